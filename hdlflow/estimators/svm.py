"""The estimator for linear SVMs, with the search for C."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit

from hdlflow import options as opt
from hdlflow.errors import InputError
from hdlflow.estimators.base import TaxonomyClassifier
from hdlflow.estimators.search import ThresholdSearch, Trial, search_c, select_best_trial
from hdlflow.estimators.tuning import FitResult, PaperScoring, TrainingData, format_level_costs
from hdlflow.features.base import Matrix, Vectorizer
from hdlflow.features.tfidf import (
    MAX_TERMS,
    SparseCountVectorizer,
    TfidfVectorizer,
    apply_supervised_weights,
)
from hdlflow.io.storage import compute_digest
from hdlflow.models.svm.model import LinearWeights, SvmModel
from hdlflow.models.svm.trainer import SvmFit, SvmTrainer, calibrate_weights, prune_taxonomy
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule
from hdlflow.validation import document_options

MAX_ENCODER_TOKENS = 512
MAX_GLOVE_TOKENS = 100_000
MAX_C_TRIALS = 5
# Encoder vectors are longer than TF-IDF rows, which has the effect of a larger C.
_INITIAL_C = {"tfidf": 1.0, "glove": 1.0, "bert": 0.1}


@document_options
@dataclass(eq=False, repr=False, kw_only=True)
class SvmClassifier(TaxonomyClassifier):
    """Linear SVMs, flat or along the edges of the taxonomy: the fastest model.

    The default, a cascade on TF-IDF, needs no download and works for any language.
    """

    features: opt.Features = "tfidf"
    structure: opt.Structure = "cascade"
    weighted: opt.Weighted = True
    c: opt.Regularization = None
    encoder: opt.SvmEncoderName = None
    vectors: opt.Vectors = "glove"
    levels: opt.CascadeLevels = None
    parents: opt.CascadeParents = None

    @property
    def method_name(self) -> str:
        return f"svm {self.structure} {self.features} {'weighted' if self.weighted else 'plain'}"

    @property
    def _prefers_node_thresholds(self) -> bool:
        """The other structures are tuned as in the paper."""
        return self.structure == "cascade"

    def _fit_model(self, data: TrainingData, checkpoints: CheckpointStore) -> list[FitResult]:
        if self.structure != "cascade" and (self.levels, self.parents) != (None, None):
            raise InputError("`levels` and `parents` apply only when `structure` is cascade.")
        vectorizer, matrix = self._fit_vectorizer(data)
        trainer = SvmTrainer(matrix, self.weighted, self.seed)
        validation = vectorizer.transform(data.validation.texts)
        # The same options may name word vectors or an encoder whose content has changed.
        values = validation if isinstance(validation, np.ndarray) else validation.data
        checkpoints = checkpoints.create_child(compute_digest(values.tobytes()))
        fit = self._fit_flat if self.structure == "flat" else self._fit_edges
        return [fit(data, vectorizer, trainer, validation, checkpoints)]

    def _fit_vectorizer(self, data: TrainingData) -> tuple[Vectorizer, Matrix]:
        texts = data.train.texts
        if self.features == "tfidf" and not data.preprocessor.reads_text:
            return SparseCountVectorizer.fit_transform(texts, MAX_TERMS)
        if self.features == "tfidf":
            vectorizer, matrix = TfidfVectorizer.fit_transform(texts, MAX_TERMS)
            if self.structure == "cascade":
                return apply_supervised_weights(vectorizer, matrix, data.train.y_true)
            return vectorizer, matrix
        data.require_text()
        from hdlflow.features.glove import fetch_word_vectors
        from hdlflow.features.pretrained import fetch_encoder
        from hdlflow.features.word_vectors import PooledVectorizer

        source, pooling = self.features.split("-")
        if source == "bert":
            encoder = fetch_encoder(self.encoder or opt.PAPER_ENCODER, MAX_ENCODER_TOKENS)
            return PooledVectorizer.fit_transform(encoder.with_cache(True), pooling, texts)
        encoder_name = self.encoder or opt.DEFAULT_ENCODER
        word_vectors = fetch_word_vectors(self.vectors, encoder_name, MAX_GLOVE_TOKENS)
        return PooledVectorizer.fit_transform(word_vectors, pooling, texts)

    def _search_c(
        self, fit: Callable[[float], tuple[SvmFit, Trial]], checkpoints: CheckpointStore
    ) -> tuple[SvmFit, list[Trial]]:
        """Each fit is a checkpoint, so that a resumed command repeats none."""

        def fit_to_arrays(c: float) -> Arrays:
            svm_fit, trial = fit(c)
            return svm_fit.to_arrays() | trial.to_arrays()

        def fit_or_resume(c: float) -> tuple[SvmFit, Trial]:
            arrays = checkpoints.get_or_compute(str(c), partial(fit_to_arrays, c))
            return SvmFit.from_arrays(arrays), Trial.from_arrays(arrays)

        initial_c = self.c or _INITIAL_C[self.features.split("-")[0]]
        fit_count = 1 if self.c else min(self.trials, MAX_C_TRIALS)
        return search_c(fit_or_resume, initial_c, fit_count, self.seed)

    def _fit_flat(
        self,
        data: TrainingData,
        vectorizer: Vectorizer,
        trainer: SvmTrainer,
        validation: Matrix,
        checkpoints: CheckpointStore,
    ) -> FitResult:
        """Fit one-vs-rest SVMs for each level independently, with one C per level."""
        taxonomy = data.taxonomy
        nodes = {level: taxonomy.get_level_nodes(level) for level in range(1, taxonomy.depth + 1)}

        def fit_level(level: int, c: float) -> tuple[SvmFit, Trial]:
            svm_fit = trainer.fit_flat(data.train.y_true[:, nodes[level]], c)
            scores = expit(svm_fit.weights.compute_margins(validation))
            flat_taxonomy = Taxonomy((f"{index:09}", "", "") for index in range(len(nodes[level])))
            y_true = data.validation.y_true[:, nodes[level]]
            rule = ThresholdRule(flat_taxonomy, (), min_depth=0)
            trial = ThresholdSearch(rule, y_true, scores, self.objective).sweep()
            return svm_fit, Trial(trial.thresholds, {level: trial.value})

        fits, trials = {}, {}
        for level in nodes:
            level_checkpoints = checkpoints.create_child(str(level))
            fits[level], trials[level] = self._search_c(
                partial(fit_level, level), level_checkpoints
            )
        by_level = LinearWeights.concatenate([svm_fit.weights for svm_fit in fits.values()])
        order = np.argsort(np.concatenate(list(nodes.values())))
        weights = LinearWeights(by_level.weights[:, order], by_level.biases[order])
        model = SvmModel(taxonomy, vectorizer, None, weights)
        seconds = {level: svm_fit.seconds_by_level[1] for level, svm_fit in fits.items()}
        return FitResult(
            model,
            params={f"l{level}_c": select_best_trial(trials[level]).c or 0 for level in nodes},
            metrics=format_level_costs(seconds, {level: len(nodes[level]) for level in nodes}),
            c_trials=[trial for level in nodes for trial in trials[level]],
            paper_scoring=PaperScoring(model.predict_local_scores, top_down=False),
        )

    def _fit_edges(
        self,
        data: TrainingData,
        vectorizer: Vectorizer,
        trainer: SvmTrainer,
        validation: Matrix,
        checkpoints: CheckpointStore,
    ) -> FitResult:
        """Fit one SVM per edge. The cascade also calibrates their margins."""
        is_cascade = self.structure == "cascade"
        tuner = self._create_tuner(data, checkpoints)
        pruned = prune_taxonomy(data.taxonomy, data.train.y_true, self.levels, self.parents)
        columns = [data.taxonomy.index[node_id] for node_id in pruned.ids]
        y_train, y_validation = data.train.y_true[:, columns], data.validation.y_true[:, columns]

        def fit(c: float) -> tuple[SvmFit, Trial]:
            svm_fit = trainer.fit_edges(pruned, y_train, c)
            if is_cascade:
                weights = calibrate_weights(svm_fit.weights, pruned, validation, y_validation)
                svm_fit = replace(svm_fit, weights=weights)
            model = SvmModel(data.taxonomy, vectorizer, pruned, svm_fit.weights)
            scores = model.score_features(validation)
            # The paper selects C without a limit on the label count.
            return svm_fit, tuner.create_search(scores, limit_label_count=is_cascade).sweep()

        svm_fit, trials = self._search_c(fit, checkpoints)
        model = SvmModel(data.taxonomy, vectorizer, pruned, svm_fit.weights)
        counts = Counter(pruned.get_child_level(parent) for parent in pruned.edges[:, 0])
        paper_scoring = PaperScoring(model.predict_local_scores, top_down=True)
        return FitResult(
            model,
            params={"best_c": select_best_trial(trials).c or 0},
            metrics=format_level_costs(svm_fit.seconds_by_level, counts),
            c_trials=trials,
            paper_scoring=None if is_cascade else paper_scoring,
            compute_pruned_fraction=model.compute_pruned_fraction,
        )
