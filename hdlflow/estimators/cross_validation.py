"""Cross-validation, which replaces a validation split that is too small to tune on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from hdlflow.corpus.deduplication import find_document_groups, merge_groups
from hdlflow.estimators.tuning import MIN_TRAINING_DOCUMENTS, FitResult, TrainingData
from hdlflow.models.base import ScoreMatrix
from hdlflow.taxonomy.hierarchy import Taxonomy

MIN_VALIDATION_DOCUMENTS = 30
FOLD_COUNT = 5


def split_folds(data: TrainingData, seed: int) -> list[TrainingData]:
    """Return `data` and, if it has few validation rows, further splits that hold out `data.train`.

    Together, the splits then hold out each row once. Near-duplicates and groups share a fold.
    """
    if len(data.validation) >= MIN_VALIDATION_DOCUMENTS:
        return [data]
    groups = find_document_groups(pd.DataFrame({"text": data.refit_examples.texts}))
    groups = merge_groups(groups[: len(data.train)], data.train_groups)
    split_count = min(FOLD_COUNT - 1, len(set(groups)))
    if split_count < 2:
        return [data]
    folds = [data]
    splitter = GroupKFold(split_count, shuffle=True, random_state=seed)
    for _, held_out_rows in splitter.split(groups, groups=groups):
        train = data.refit_examples[np.setdiff1d(range(len(data.refit_examples)), held_out_rows)]
        held_out = data.train[held_out_rows]
        if len(train) >= MIN_TRAINING_DOCUMENTS and train.y_true.any() and held_out.y_true.any():
            folds.append(TrainingData(data.taxonomy, train, held_out, data.preprocessor))
    return folds


@dataclass(frozen=True, repr=False)
class OutOfFoldScorer:
    """Scores a held-out text by the function of its fold, and any other text by the first."""

    functions: Sequence[Callable[[Sequence[str]], ScoreMatrix]]
    fold_by_text: dict[str, int]

    def __call__(self, texts: Sequence[str]) -> ScoreMatrix:
        folds = np.array([self.fold_by_text.get(text, 0) for text in texts])
        order = np.argsort(folds, kind="stable")
        parts = [
            self.functions[fold]([texts[row] for row in np.flatnonzero(folds == fold).tolist()])
            for fold in np.unique(folds)
        ]
        return np.concatenate(parts)[np.argsort(order)]


@dataclass(frozen=True, repr=False)
class OutOfFoldModel:
    """The part of `Model` that tuning needs, with out-of-fold scores."""

    taxonomy: Taxonomy
    predict_scores: OutOfFoldScorer

    def with_cache(self, enabled: bool) -> Self:
        return self


def pool_folds(folds: Sequence[TrainingData]) -> TrainingData:
    """Return the first split, with the held-out rows of all `folds` as its validation rows."""
    validation = sum((fold.validation for fold in folds[1:]), folds[0].validation)
    return replace(folds[0], validation=validation)


def pool_results(folds: Sequence[TrainingData], results: Sequence[FitResult]) -> FitResult:
    """Return the first result, with a model that scores each fold's held-out rows out of fold."""
    if len(results) == 1:
        return results[0]
    fold_by_text = {
        text: index for index, fold in enumerate(folds) for text in fold.validation.texts
    }
    scorer = OutOfFoldScorer([result.model.predict_scores for result in results], fold_by_text)
    model: Any = OutOfFoldModel(folds[0].taxonomy, scorer)
    paper_scoring = results[0].paper_scoring
    if paper_scoring:
        scorings = [result.paper_scoring or paper_scoring for result in results]
        functions = [scoring.predict_local_scores for scoring in scorings]
        scorer = OutOfFoldScorer(functions, fold_by_text)
        paper_scoring = replace(paper_scoring, predict_local_scores=scorer)
    return replace(results[0], model=model, paper_scoring=paper_scoring)
