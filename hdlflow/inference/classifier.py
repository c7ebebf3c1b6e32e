"""The fitted classifier that is evaluated, stored and served."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from hdlflow import __version__
from hdlflow.corpus.documents import DocumentInput, to_document_frame
from hdlflow.corpus.preprocessing import (
    SPARSE_FEATURES,
    Preprocessor,
    get_text_columns,
    migrate_preprocessing,
    to_plain_text,
)
from hdlflow.errors import InputError
from hdlflow.inference.explanation import PhraseAttribution, SimilarDocumentIndex, extract_phrases
from hdlflow.inference.out_of_distribution import OutOfDistributionDetector, sample_rows
from hdlflow.inference.provenance import TrainingProvenance
from hdlflow.inference.selection import LabelSelector, compute_terminal_fractions, qualify_names
from hdlflow.io.storage import read_manifest, write_json
from hdlflow.metrics.report import EvaluationReport
from hdlflow.models.base import LabeledTexts, Model, ScoreMatrix, load_model
from hdlflow.options import (
    Evidence,
    Exclude,
    MaxLabels,
    MinLabels,
    Precision,
    PredictionOptions,
    Threshold,
    TopK,
    Withhold,
)
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.parallel import compute_in_batches, iter_batches, parallel_map
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.calibration import Calibrator, PrecisionThresholds
from hdlflow.thresholding.rule import ThresholdRule
from hdlflow.validation import validate_options

FORMAT_VERSION = 2
MANIFEST_FILE = "classifier.json"
_ARRAYS_FILE = "trust.npz"
_BATCH_SIZE = 1024
_EVIDENCE_BATCH_SIZE = 8
# A third of the work holds the GIL, so more threads would only wait.
_MAX_THREADS = 3
_SCORE_DECIMALS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A fitted hierarchical, multi-label text classifier.

    `hdlflow.load` returns one, and a fitted estimator holds one as `classifier_`.

    Attributes:
        model: Scores each node of the taxonomy for a cleaned text.
        rule: The tuned thresholds that turn scores into labels.
        preprocessor: Cleans documents as they were cleaned for training.
        support: The number of training documents of each node, shape (n_nodes,).
        provenance: Hashes of the training corpus, and the predictions for its held-out splits.
        objective: The metric that the thresholds were tuned for.
        calibrator: Turns scores into probabilities.
        precision_thresholds: The probability thresholds for each target `precision`.
        terminal_fractions: For each node, the fraction of its training documents that have none
            of its children, shape (n_nodes,).
        detector: Flags text that is unlike the training data.
        returns_probabilities: Whether `predict` returns calibrated scores and unique names. Models
            of format 1 return the model's raw scores and the taxonomy's names.
        hdlflow_version: The release of hdlflow that wrote the classifier.
        uri: Where `hdlflow.load` read it from, or None. It is not stored.
    """

    model: Model
    rule: ThresholdRule
    preprocessor: Preprocessor
    support: np.ndarray
    provenance: TrainingProvenance
    objective: str
    calibrator: Calibrator
    precision_thresholds: PrecisionThresholds
    terminal_fractions: np.ndarray
    detector: OutOfDistributionDetector
    returns_probabilities: bool = True
    hdlflow_version: str = __version__
    uri: str | None = None

    def __repr__(self) -> str:
        uri = f", uri={self.uri!r}" if self.uri else ""
        return f"Classifier(family={self.model.family!r}, nodes={len(self.taxonomy)}{uri})"

    @property
    def taxonomy(self) -> Taxonomy:
        """The hierarchy of labels."""
        return self.model.taxonomy

    @property
    def classes_(self) -> np.ndarray:
        """The node ids, in the column order of `predict_proba`, shape (n_nodes,)."""
        return np.array(self.taxonomy.ids, dtype=object)

    @validate_options
    def predict(
        self,
        X: DocumentInput,
        *,
        precision: Precision = None,
        top_k: TopK = None,
        min_labels: MinLabels = None,
        max_labels: MaxLabels = None,
        evidence: Evidence = False,
        withhold: Withhold = True,
        threshold: Threshold = None,
        exclude: Exclude = None,
    ) -> pd.DataFrame:
        """Predict the most specific labels of each document. Their ancestors are implied.

        `X` is one string, a sequence of strings, or a DataFrame with the columns `title` and
        `abstract`, or `text`, and optionally `id`. The `columns` and the `keywords` that the
        classifier was trained with apply to a DataFrame too. If it was trained on sparse
        features, a string has the form "8:1 18:2", and the column is `sparse_features`.

        The result has one row per document and is indexed like `X`. `labels`, `names` and `scores`
        are lists in descending score order, and the scores are calibrated probabilities.
        `evidence` adds the lists `paths`, `phrases` and `confidences`, which repeats the
        probabilities. `flag` is "empty", "foreign", "unfamiliar" or "".
        """
        options = PredictionOptions(
            precision, top_k, min_labels, max_labels, evidence, withhold, threshold, exclude
        )
        return self.predict_with_options(X, options)

    def predict_proba(self, X: DocumentInput) -> np.ndarray:
        """Return the calibrated probability of each class, shape (n_documents, n_nodes).

        Columns follow `classes_`. Rows do not sum to 1, because a document can have several
        labels. No node is more probable than its parents, and an empty document gets all zeros.
        """
        return self.calibrator.transform(self.predict_scores(self.preprocess(X)))

    def embed(self, X: DocumentInput) -> np.ndarray:
        """Return the mean-pooled encoder vector of each document, shape (n_documents, n_features).

        Raises InputError if the model has no encoder or word vectors, as with TF-IDF features.
        """
        if self.model.encoder is None:
            raise InputError(
                f"{self!r} has no encoder, so it cannot embed documents. "
                "Use a model that was trained on an encoder or on word vectors."
            )
        return self.model.encoder.embed(self.preprocess(X))

    def preprocess(self, X: DocumentInput) -> list[str]:
        """Return the cleaned text that the model receives for each document."""
        return self.preprocessor.transform(self._validate_input(X))

    def predict_scores(self, cleaned_texts: Sequence[str], use_cache: bool = False) -> ScoreMatrix:
        """Return the uncalibrated scores of cleaned texts, shape (n_documents, n_nodes).

        With `use_cache`, expensive features such as encoder vectors are cached on disk.
        """
        model = self.model.with_cache(use_cache)
        return predict_score_matrix(model.predict_scores, cleaned_texts, len(self.taxonomy))

    def evaluate(self, examples: LabeledTexts) -> EvaluationReport:
        """Compare the predictions for cleaned texts with their true labels.

        As in `predict`, flagged texts get no labels.
        """
        texts = self.detector.blank_flagged_texts(examples.texts, self.preprocessor)
        scores = self.predict_scores(texts, use_cache=True)
        y_pred, probabilities = self.rule.apply(scores), self.calibrate_scores(scores)
        return EvaluationReport(
            self.taxonomy, examples.y_true, scores, y_pred, self.support, probabilities
        )

    def calibrate_scores(self, scores: ScoreMatrix) -> ScoreMatrix:
        """Convert the model's scores to those that `predict` returns."""
        if not self.returns_probabilities:
            return scores
        return compute_in_batches(lambda rows: self.calibrator.transform(scores[rows]), len(scores))

    def flag_texts(self, cleaned_texts: Sequence[str]) -> list[str]:
        """Return for each cleaned text why its labels are unreliable, or "" if they are not.

        The reasons are "empty", "foreign" (another language) and "unfamiliar" (rare vocabulary).
        """
        return self.detector.flag_texts(cleaned_texts, self.preprocessor)

    def get_display_parts(self, documents: pd.DataFrame) -> list[tuple[str, ...]]:
        """Return each document's text columns without markup, as they are shown to a reader."""
        columns = get_text_columns(documents.columns) if self.preprocessor.reads_text else []
        return [tuple(map(to_plain_text, row)) for row in documents[columns].to_numpy()]

    def attribute_phrases(self, cleaned_text: str, parts: Sequence[str]) -> PhraseAttribution:
        """Measure how much the phrases in a document's display `parts` add to each node's score."""
        statistics = self.detector.term_statistics
        phrases, tokenizer = extract_phrases(parts, statistics), statistics.tokenizer
        return PhraseAttribution.from_occlusion(
            cleaned_text, phrases, self.predict_scores, tokenizer
        )

    def predict_with_options(
        self,
        X: DocumentInput,
        options: PredictionOptions,
        source_name: str = "The input",
        similar_index: SimilarDocumentIndex | None = None,
    ) -> pd.DataFrame:
        """Predict as `predict` does, with options that are already validated.

        `source_name` names `X` in error messages. `similar_index` adds the column `similar`.
        """
        documents = self._validate_input(X, source_name)
        batch_size = _EVIDENCE_BATCH_SIZE if options.evidence else _BATCH_SIZE
        batches = [documents.iloc[rows] for rows in iter_batches(len(documents), batch_size)]
        selector = LabelSelector(self, options)
        predict_batch = partial(self._predict_batch, selector=selector, similar_index=similar_index)
        # A network already uses every core.
        max_threads = 1 if self.model.capabilities.runs_networks else _MAX_THREADS
        records: list[dict[str, Any]] = []
        with create_progress_bar("Scoring", len(documents), "documents") as progress:
            for batch_records in parallel_map(predict_batch, batches, max_threads=max_threads):
                records += batch_records
                progress.update(len(batch_records))
        columns = [*_get_list_columns(options, similar_index), "flag"]
        predictions = pd.DataFrame(records, documents.index, columns, dtype=object)
        predictions.insert(0, "id", documents["id"].to_numpy())
        return predictions

    @classmethod
    def from_model(
        cls,
        model: Model,
        rule: ThresholdRule,
        *,
        preprocessor: Preprocessor,
        detector: OutOfDistributionDetector,
        objective: str,
        train: LabeledTexts,
        validation: LabeledTexts,
        validation_scores: ScoreMatrix,
    ) -> Self:
        """Calibrate a model on `validation_scores`, which must be held-out predictions."""
        taxonomy, support = model.taxonomy, train.y_true.sum(axis=0)
        rows = sample_rows(len(validation))
        scores, y_true = validation_scores[rows], validation.y_true[rows]
        calibrator = Calibrator.fit(taxonomy, scores, y_true, support)
        return cls(
            model,
            rule,
            preprocessor,
            support,
            TrainingProvenance.from_training(train, validation, rule.apply(validation_scores)),
            objective,
            calibrator,
            PrecisionThresholds.fit(taxonomy, calibrator.transform(scores), y_true),
            compute_terminal_fractions(taxonomy, train.y_true),
            detector,
        )

    def save(self, directory: str | PathLike[str]) -> None:
        """Write the classifier to `directory` as arrays, JSON and ONNX, without pickle."""
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.model.save(directory)
        self.provenance.save(directory)
        np.savez_compressed(
            directory / _ARRAYS_FILE,
            allow_pickle=False,
            slopes=self.calibrator.slopes,
            shifts=self.calibrator.intercepts,
            cutoffs=self.precision_thresholds.table,
            stops=self.terminal_fractions,
            **self.detector.to_arrays(),
        )
        manifest = {
            "format": FORMAT_VERSION,
            "hdlflow_version": __version__,
            "family": self.model.family,
            "thresholds": self.rule.thresholds,
            "scales": None if self.rule.node_scales is None else self.rule.node_scales.tolist(),
            "objective": self.objective,
            "least_level": self.rule.min_depth,
            "max_labels": self.rule.max_labels,
            "returns_probabilities": self.returns_probabilities,
            "preprocessor": self.preprocessor.to_manifest(),
            "support": self.support.tolist(),
            "taxonomy": self.taxonomy.to_manifest(),
        }
        write_json(directory / MANIFEST_FILE, manifest)

    @classmethod
    def load(cls, directory: str | PathLike[str]) -> Self:
        """Read a classifier that `save` wrote. Raises InputError if its files are damaged."""
        directory = Path(directory)
        manifest = read_manifest(directory / MANIFEST_FILE, FORMAT_VERSION)
        try:
            manifest = migrate_manifest(manifest)
            taxonomy = Taxonomy.from_manifest(manifest["taxonomy"])
            thresholds, min_depth = tuple(manifest["thresholds"]), manifest["least_level"]
            node_scales = manifest["scales"] and np.array(manifest["scales"], dtype=np.float32)
            rule = ThresholdRule(
                taxonomy, thresholds, min_depth, True, node_scales, manifest["max_labels"]
            )
            with np.load(directory / _ARRAYS_FILE) as arrays:
                return cls(
                    load_model(manifest["family"], directory, taxonomy),
                    rule,
                    Preprocessor.from_manifest(manifest["preprocessor"]),
                    np.array(manifest["support"]),
                    TrainingProvenance.load(directory),
                    manifest["objective"],
                    Calibrator(taxonomy, arrays["slopes"], arrays["shifts"]),
                    PrecisionThresholds(taxonomy, arrays["cutoffs"]),
                    arrays["stops"],
                    OutOfDistributionDetector.from_arrays(arrays),
                    manifest["returns_probabilities"],
                    manifest["hdlflow_version"],
                )
        # Each library has its own error for a missing or truncated file, and tokenizers raises
        # a bare Exception.
        except Exception as error:
            raise InputError(f"The model in {directory} cannot be loaded: {error}") from error

    @cached_property
    def _output_names(self) -> list[str]:
        return qualify_names(self.taxonomy) if self.returns_probabilities else self.taxonomy.names

    def _validate_input(self, X: DocumentInput, source_name: str = "The input") -> pd.DataFrame:
        columns, reads_keywords = self.preprocessor.columns, self.preprocessor.reads_keywords
        documents = to_document_frame(X, source_name, columns, reads_keywords)
        if not (self.preprocessor.reads_text or isinstance(X, pd.DataFrame)):
            documents = documents.rename(columns={"text": SPARSE_FEATURES})
            return to_document_frame(documents, source_name)
        self.preprocessor.check_input_kind(documents, source_name)
        return documents

    def _predict_batch(
        self,
        documents: pd.DataFrame,
        selector: LabelSelector,
        similar_index: SimilarDocumentIndex | None,
    ) -> list[dict[str, Any]]:
        """Return one output record per document. Empty and withheld ones get empty lists."""
        options, texts = selector.options, self.preprocessor.transform(documents)
        flags = self.flag_texts(texts)
        columns = _get_list_columns(options, similar_index)
        records: list[dict[str, Any]]
        records = [{column: [] for column in columns} | {"flag": flag} for flag in flags]
        withhold = options.withhold or options.precision
        rows = [row for row, text in enumerate(texts) if text and not (withhold and flags[row])]
        if not rows:
            return records
        score_matrix = selector.predict_scores([texts[row] for row in rows])
        parts = self.get_display_parts(documents) if options.evidence else []
        ids, names = self.taxonomy.ids, self._output_names
        output_scores = self.calibrate_scores(score_matrix)
        selected = selector.select(score_matrix, output_scores)
        for index, (row, nodes) in enumerate(zip(rows, selected, strict=True)):
            records[row]["labels"] = [ids[node] for node in nodes]
            records[row]["names"] = [names[node] for node in nodes]
            records[row]["scores"] = _round_scores(output_scores[index], nodes)
            if options.evidence and nodes:
                records[row] |= self._explain_labels(
                    nodes, score_matrix[index], texts[row], parts[row]
                )
            if similar_index:
                records[row]["similar"] = similar_index.query(texts[row], nodes)
        return records

    def _explain_labels(
        self, node_indices: list[int], scores: np.ndarray, cleaned_text: str, parts: Sequence[str]
    ) -> dict[str, list[Any]]:
        """Return the `evidence` columns of one document. `scores` has shape (n_nodes,)."""
        (probabilities,) = self.calibrator.transform(scores[None])
        paths = [self.taxonomy.get_path(node, probabilities) for node in node_indices]
        attribution = self.attribute_phrases(cleaned_text, parts)
        return {
            "confidences": _round_scores(probabilities, node_indices),
            "paths": [" > ".join(self.taxonomy.names[node] for node in path) for path in paths],
            "phrases": [attribution.get_top_phrases(node) for node in node_indices],
        }


def predict_score_matrix(
    score_function: Callable[[Sequence[str]], ScoreMatrix], texts: Sequence[str], node_count: int
) -> ScoreMatrix:
    """Score cleaned texts in batches, shape (n_documents, n_nodes). An empty text scores 0."""
    scores = np.zeros((len(texts), node_count), dtype=np.float32)
    for batch in iter_batches(len(texts), description="Scoring"):
        if rows := [row for row in range(batch.start, batch.stop) if texts[row]]:
            scores[rows] = score_function([texts[row] for row in rows])
    return scores


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a stored manifest in the current format, with the settings that its model had."""
    if manifest["format"] > 1:
        return manifest
    settings = {"hdlflow_version": "0.1.0", "max_labels": None, "returns_probabilities": False}
    language, reads_text = manifest["language"], manifest["reads_text"]
    return settings | manifest | migrate_preprocessing(manifest["taxonomy"], language, reads_text)


def _get_list_columns(
    options: PredictionOptions, similar_index: SimilarDocumentIndex | None
) -> list[str]:
    evidence = ["confidences", "paths", "phrases"] if options.evidence else []
    return ["labels", "names", "scores", *evidence, *(["similar"] if similar_index else [])]


def _round_scores(scores: np.ndarray, node_indices: list[int]) -> list[float]:
    return [round(float(scores[node]), _SCORE_DECIMALS) for node in node_indices]
