"""The scikit-learn interface that all model families share."""

import logging
import re
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from hdlflow import options as opt
from hdlflow.corpus.deduplication import find_document_groups, merge_groups
from hdlflow.corpus.documents import COLUMN_SPECS, to_document_frame
from hdlflow.corpus.preprocessing import KEYWORDS, Preprocessor, join_text_columns
from hdlflow.corpus.splits import TRAIN, VALIDATION, check_user_groups, split_groups
from hdlflow.errors import InputError
from hdlflow.estimators.cross_validation import pool_folds, pool_results, split_folds
from hdlflow.estimators.targets import TargetFormat, parse_targets
from hdlflow.estimators.tuning import (
    FitResult,
    ThresholdTuner,
    TrainingData,
    TunedModel,
    check_matrix_size,
)
from hdlflow.inference.classifier import Classifier
from hdlflow.inference.out_of_distribution import OutOfDistributionDetector
from hdlflow.io.columns import normalize_column_name, to_items, to_text
from hdlflow.metrics.classification import ConfusionCounts, compute_level_f1
from hdlflow.metrics.report import get_labeled_levels
from hdlflow.models.base import LabeledTexts
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, CheckpointStore
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.taxonomy.readers import load_taxonomy
from hdlflow.validation import get_options

logger = logging.getLogger(__name__)


@dataclass(eq=False, repr=False, kw_only=True)
class TaxonomyClassifier(ClassifierMixin, BaseEstimator, ABC):
    """Base class of the estimators: splits, fits, tunes thresholds and calibrates.

    A subclass declares its hyperparameters as fields and implements `_fit_model`. After `fit`:

    - `classes_` has the label of each column of `predict_proba`.
    - `classifier_` is the `Classifier`, which also returns names, evidence and flags, and saves.
    - `best_params_` has the selected thresholds and hyperparameters, and `best_score_` the
      objective on the validation rows.
    """

    taxonomy: opt.TaxonomySource = None
    language: opt.Language = "any"
    seed: opt.Seed = 0
    trials: opt.Trials = 100
    objective: opt.Objective = "macro_f1"
    thresholds: opt.Thresholds = None

    @property
    @abstractmethod
    def method_name(self) -> str:
        """The family and its main settings, as in run names."""

    @abstractmethod
    def _fit_model(self, data: TrainingData, checkpoints: CheckpointStore) -> list[FitResult]:
        """Fit one or more candidate models on `data.train`."""

    @property
    def _prefers_node_thresholds(self) -> bool:
        """Whether one threshold per node improves this model's macro-F1."""
        return False

    def fit(self, X: Any, y: Any, *, validation_data: tuple[Any, Any] | None = None) -> Self:
        """Fit a model, and tune its thresholds and calibration on validation rows.

        `X` is a sequence of strings, or a DataFrame with `title` and `abstract`, or `text`. `y` is
        one list of labels per document, one label per document, or an indicator matrix. A label
        implies its ancestors. With `taxonomy=None`, labels that are paths (Science/Physics) define
        a tree, and other labels a flat taxonomy. Documents without text are skipped. A `keywords`
        column is part of the text, unless `y` was derived from it.

        Without `validation_data`, a pair `(X, y)`, a fifth of the rows is held out by iterative
        stratification, with near-duplicates on the same side, and likewise rows that share a value
        in the column `group` of `X`. With fewer than 30 validation rows, tuning and calibration
        use 5-fold cross-validated predictions of all rows.
        """
        estimator = self._validate_hyperparameters()
        target_format, node_ids = parse_targets(y, estimator._load_taxonomy())
        taxonomy = target_format.taxonomy
        check_matrix_size(len(node_ids), taxonomy)
        documents = _to_documents(X, len(node_ids))
        if KEYWORDS in documents and _is_label_source(documents[KEYWORDS], y, node_ids):
            documents = documents.drop(columns=KEYWORDS)
        preprocessor = Preprocessor.from_documents(documents, taxonomy, estimator.language)
        documents = preprocessor.clean_columns(documents)
        examples = LabeledTexts(join_text_columns(documents), taxonomy.encode(node_ids))
        rows = np.flatnonzero([*map(bool, examples.texts)])
        user_groups = _get_user_groups(X, len(node_ids))[rows]
        if validation_data is None:
            groups = find_document_groups(documents.iloc[rows].reset_index(drop=True))
            labels = taxonomy.encode_sparse(node_ids)[rows]
            declared, previous = (np.full(len(rows), split, object) for split in (TRAIN, ""))
            groups = merge_groups(groups, user_groups)
            splits = split_groups(groups, declared, labels, estimator.seed, previous)
            check_user_groups(user_groups, splits, labels, (TRAIN, VALIDATION))
            user_groups = user_groups[splits == TRAIN]
            train, validation = (examples[rows[splits == split]] for split in (TRAIN, VALIDATION))
        else:
            _, node_ids = parse_targets(validation_data[1], taxonomy)
            texts = preprocessor.transform(_to_documents(validation_data[0], len(node_ids)))
            train, validation = examples[rows], LabeledTexts(texts, taxonomy.encode(node_ids))
            all_groups = np.append(user_groups, _get_user_groups(validation_data[0], len(texts)))
            splits = np.repeat([TRAIN, VALIDATION], [len(train), len(validation)])
            check_user_groups(all_groups, splits, (train + validation).y_true, ())
        self.fit_training_data(TrainingData(taxonomy, train, validation, preprocessor, user_groups))
        parts = [train, validation]
        provenance = self.classifier_.provenance.with_legacy_hashes(parts, preprocessor, taxonomy)
        self.classifier_: Classifier = replace(self.classifier_, provenance=provenance)
        self._target_format = target_format
        return self

    def fit_training_data(
        self, data: TrainingData, checkpoints: CheckpointStore = NO_CHECKPOINTS
    ) -> Self:
        """Fit on rows that are already preprocessed and split, resuming from `checkpoints`.

        Also sets `candidates_`, the tuned models from best to worst; `validation_`, the rows that
        they were tuned on; and `validation_results_`, the report and the metrics of each for those
        rows, from before any refit.
        """
        estimator = self._validate_hyperparameters()
        folds = split_folds(data, estimator.seed)
        if len(folds) > 1:
            logger.info(f"Only {len(data.validation)} validation rows: cross-validating instead")
        results_by_fold = [
            estimator._fit_model(fold, checkpoints.create_child(f"fold {index}"))
            for index, fold in enumerate(folds)
        ]
        pooled = pool_folds(folds)
        tuner = estimator._create_tuner(pooled, checkpoints)
        detector = OutOfDistributionDetector.fit(
            [(fold.train, fold.validation.texts) for fold in folds]
        )
        evaluated = []
        for results in zip(*results_by_fold, strict=True):
            tuned = tuner.tune(pool_results(folds, results), detector)
            validation_result = tuned.evaluate(VALIDATION, pooled.validation)
            evaluated.append((_finalize(tuned, results[0], data), validation_result))
        evaluated.sort(key=lambda pair: -pair[0].objective_value)
        self.candidates_, self.validation_results_ = zip(*evaluated, strict=True)
        self.validation_ = pooled.validation
        best = self.candidates_[0]
        self.classifier_ = best.classifier
        self.best_params_ = best.params
        self.best_score_ = best.objective_value
        self._target_format = TargetFormat.from_taxonomy(data.taxonomy)
        return self

    @property
    def classes_(self) -> np.ndarray:
        """The node ids, spelled as in `y` if that is single-label, or an indicator's columns."""
        check_is_fitted(self)
        return self._target_format.classes

    def predict(self, X: Any) -> Any:
        """Predict labels in the form of the `y` that was passed to `fit`.

        Label lists have the most specific labels, best first. An indicator matrix also marks
        their ancestors. Text that is unlike the training data gets no labels, unless `y` had
        exactly one label per document.
        """
        check_is_fitted(self)
        return self._target_format.decode(self._predict_node_ids(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities of shape (n_documents, n_classes).

        Each is the probability that one class applies, so rows do not sum to 1.
        """
        check_is_fitted(self)
        return self.classifier_.predict_proba(X)[:, self._target_format.node_indices]

    def score(self, X: Any, y: Any) -> float:
        """Return the `objective`, averaged over the levels of the taxonomy that `y` reaches."""
        check_is_fitted(self)
        taxonomy = self.classifier_.taxonomy
        target_format, node_ids = parse_targets(y, None if self.taxonomy is None else taxonomy)
        # A taxonomy that the training labels defined may lack labels of `y`. They count as missed.
        taxonomy = Taxonomy([*taxonomy.to_rows(), *target_format.taxonomy.to_rows()])
        y_true = taxonomy.encode(node_ids)
        y_pred = taxonomy.encode(self._predict_node_ids(_to_documents(X, len(node_ids))))
        counts = ConfusionCounts.from_matrices(y_true, y_pred)
        f1_by_level = [
            compute_level_f1(self.classifier_.objective, taxonomy, level, y_true, y_pred, counts)
            for level in get_labeled_levels(taxonomy, y_true)
        ]
        return float(np.mean(f1_by_level or 0))

    def _predict_node_ids(self, X: Any) -> list[list[str]]:
        if self._target_format.layout != "single":
            return list(self.classifier_.predict(X)["labels"])
        # A document without text gets the most frequent top-level class.
        prior = self.classifier_.taxonomy.ids[self.classifier_.support.argmax()]
        labels = self.classifier_.predict(X, min_labels=1, max_labels=1, withhold=False)["labels"]
        return [row or [prior] for row in labels]

    def _validate_hyperparameters(self) -> Self:
        """Return a copy with normalized values. scikit-learn forbids changing them in place."""
        options = get_options(type(self))
        values = {name: option.validate(getattr(self, name)) for name, option in options.items()}
        return copy(self).set_params(**values)

    def _load_taxonomy(self) -> Taxonomy | None:
        source = self.taxonomy
        if source is None or (isinstance(source, str) and source.lower() == opt.PATHS_TAXONOMY):
            return None
        return load_taxonomy(source, self.language)

    def _create_tuner(self, data: TrainingData, checkpoints: CheckpointStore) -> ThresholdTuner:
        # For micro-F1, one threshold on probabilities is optimal.
        per_node = self._prefers_node_thresholds and self.objective == "macro_f1"
        if self.thresholds:
            per_node = self.thresholds == "node"
        return ThresholdTuner(data, self.objective, per_node, self.trials, self.seed, checkpoints)

    def __repr__(self) -> str:
        return " ".join(super().__repr__().split())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.classifier_tags.multi_label = True
        # For a classifier, `cv=5` inspects `y` to stratify it, and raises an error on label lists.
        # Scorers, which need the type, see only fitted estimators.
        if "classifier_" not in vars(self):
            tags.estimator_type = None
        return tags


def _finalize(tuned: TunedModel, result: FitResult, data: TrainingData) -> TunedModel:
    """Return `tuned` with the model to serve: that of `result`, refitted if it can be."""
    model, fitted = (
        (result.refit(), data.refit_examples) if result.refit else (result.model, data.train)
    )
    split_hashes = tuned.classifier.provenance.split_hashes | {VALIDATION: data.validation.hashes}
    provenance = replace(
        tuned.classifier.provenance, split_hashes=split_hashes, fitted_hashes=fitted.hashes
    )
    support = fitted.y_true.sum(axis=0)
    classifier = replace(
        tuned.classifier, model=model.with_cache(False), provenance=provenance, support=support
    )
    return replace(
        tuned, classifier=classifier, fit_result=replace(result, model=model, refit=None)
    )


def _is_label_source(keywords: pd.Series, y: Any, node_ids: list[list[str]]) -> bool:
    """Return whether `y` is named like a keyword column, or most rows' labels are its words."""
    if COLUMN_SPECS[KEYWORDS].find_matches([str(getattr(y, "name", ""))]):
        return True

    def get_words(items: list[Any]) -> set[str]:
        return set(re.findall(r"\w+", " ".join(map(str, items)).casefold()))

    pairs = zip(map(to_items, keywords), node_ids, strict=True)
    return 2 * sum(get_words(items) == get_words(ids) for items, ids in pairs) > len(keywords)


def _get_user_groups(X: Any, row_count: int) -> np.ndarray:
    """Return each row's value in the column `group` of a DataFrame, or ""."""
    columns = X.items() if isinstance(X, pd.DataFrame) else ()
    matches = (cells for name, cells in columns if normalize_column_name(str(name)) == "group")
    return np.array(list(map(to_text, next(matches, [""] * row_count))), object)


def _to_documents(X: Any, row_count: int) -> pd.DataFrame:
    documents = to_document_frame(X, "X", with_keywords=True)
    if len(documents) != row_count:
        raise InputError(f"X has {len(documents):,} documents, and y has {row_count:,} rows.")
    return documents
