"""Compare a model version with the champion, verify it, and move the alias if it is better."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from scipy import sparse

from hdlflow.commands.steps.models import load_classifier
from hdlflow.corpus.hashing import find_hash_indices
from hdlflow.corpus.preprocessing import EXAMPLE_SPARSE_FEATURES
from hdlflow.corpus.splits import TEST, VALIDATION
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.metrics.bootstrap import PairedBootstrap
from hdlflow.metrics.classification import OBJECTIVE_NAMES, ConfusionCounts
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.models.base import LabeledTexts
from hdlflow.tracking import registry
from hdlflow.tracking.aliases import CHAMPION_ALIAS, get_champion_version, replace_champion
from hdlflow.tracking.registry import ModelVersion
from hdlflow.tracking.runs import Run

logger = logging.getLogger(__name__)

# The fraction of the champion's documents that the candidate's data must contain.
_MIN_SHARED_FRACTION = 0.5
# On a smaller subset of the validation split, sampling noise would decide.
_MIN_COMPARED_ROWS = 30
# The labels are not trusted if more of the shared validation rows have changed labels, or if the
# champion's micro-F1 on the compared rows is below this fraction of its stored value.
_MAX_RELABELED_FRACTION = 0.2
_MIN_RETAINED_FRACTION = 0.7
_MAX_VERIFIED_TEXTS = 64
_SCORE_TOLERANCE = 0.001
_MISMATCH_TAG = "answers_differed"


@dataclass(frozen=True)
class PromotionDecision:
    """Whether a candidate should replace the champion. `was_scored`: metrics decided it."""

    approved: bool
    reason: str
    was_scored: bool = False


@dataclass(frozen=True)
class PromotionResult:
    """Whether `model` is the champion now, and why.

    `previous_champion` is the version that it was scored against, if any. `can_force` tells
    whether `force` would override a rejection.
    """

    model: ModelVersion
    promoted: bool
    reason: str = field(repr=False)
    previous_champion: ModelVersion | None = field(default=None, repr=False)
    can_force: bool = field(default=False, repr=False)

    @property
    def force_command(self) -> str:
        """The shell command that promotes the model regardless of the comparison."""
        return f"hdlflow promote {shlex.quote(self.model.uri)} --force"

    def __str__(self) -> str:
        subject = f"Version {self.model.version} of {self.model.name}"
        verb = "is" if self.promoted else "did not become"
        return f"{subject} {verb} the {CHAMPION_ALIAS}: {self.reason}."


def try_promotion(
    run: Run,
    model_version: ModelVersion,
    classifier: Classifier,
    validation_texts: Sequence[str] | None = None,
    force: bool = False,
) -> PromotionResult:
    """Make `model_version` the champion if it is better and works in a new process.

    `validation_texts` are the cleaned texts of its validation split, which only a training
    command has. `force` overrides the comparison, but not the verification in a new process.
    """
    name, version = model_version.name, model_version.version
    verify_once = cache(lambda: _verify_stored_model(model_version, classifier, validation_texts))
    # A concurrent training may move the alias. The comparison then repeats with the new champion.
    while (champion_version := get_champion_version(name)) != version:
        champion = ModelVersion(name, champion_version) if champion_version else None
        decision = _compare_with_version(classifier, champion, validation_texts)
        if _MISMATCH_TAG in registry.get_version_tags(model_version):
            decision = PromotionDecision(False, "its predictions changed when it was stored")
        if force and not decision.approved:
            decision = PromotionDecision(True, f"forced, although {decision.reason}")
        can_force = not decision.approved
        if decision.approved and (failure := verify_once()):
            decision = PromotionDecision(False, failure)
        if not decision.approved or replace_champion(name, champion_version, version):
            baseline = champion if decision.was_scored else None
            result = PromotionResult(
                model_version, decision.approved, decision.reason, baseline, can_force
            )
            log_promotion(run, result)
            return result
    return PromotionResult(model_version, True, "it already had the alias")


def log_promotion(run: Run, result: PromotionResult) -> None:
    """Tag the model version and `run` with the outcome and its reason."""
    outcome = "promoted" if result.promoted else "not promoted"
    tags = {"promotion": outcome, "promotion_reason": result.reason}
    registry.set_version_tags(result.model, tags)
    for key, value in tags.items():
        run.set_tag(key, value)


def compare_with_champion(
    candidate: Classifier, champion: Classifier, validation_texts: Sequence[str] | None
) -> PromotionDecision:
    """Compare two models on the candidate's validation rows that are held out from both.

    The metric is the champion's objective. Without `validation_texts`, only rows with stored
    predictions of both models are compared.
    """
    if candidate.taxonomy.structure_digest != champion.taxonomy.structure_digest:
        return PromotionDecision(False, "the models have different taxonomies")
    if candidate.preprocessor.reads_text != champion.preprocessor.reads_text:
        return PromotionDecision(False, "one model reads text, and the other sparse features")
    if validation_texts is not None:
        source = candidate.preprocessor
        validation_texts = champion.preprocessor.convert_texts(validation_texts, source)
    ambiguous_hashes = np.empty(0, np.uint64)
    if candidate.preprocessor.uses_legacy_hashes != champion.preprocessor.uses_legacy_hashes:
        ambiguous_hashes = candidate.provenance.find_ambiguous_legacy_hashes()
        candidate = replace(candidate, provenance=candidate.provenance.to_legacy())
        champion = replace(champion, provenance=champion.provenance.to_legacy())
    shared = np.isin(champion.provenance.all_hashes, candidate.provenance.all_hashes).mean()
    if shared < _MIN_SHARED_FRACTION:
        reason = f"its data lacks {1 - shared:.0%} of the champion's documents"
        return PromotionDecision(False, reason)
    predictions = candidate.provenance.predictions[VALIDATION]
    rows, champion_y_pred = _predict_held_out_rows(champion, predictions, validation_texts)
    held_out = predictions[rows]
    min_rows = min(_MIN_COMPARED_ROWS, len(predictions))
    if champion.preprocessor.uses_legacy_hashes:
        # Format 1 had no cross-validation, so only the validation split is held out from it.
        min_rows = min(min_rows, len(candidate.provenance.split_hashes[VALIDATION]))
    if len(rows) < min_rows or not held_out.y_true.nnz:
        return PromotionDecision(
            False,
            f"{len(rows):,} of {len(predictions):,} validation rows are held out from both "
            f"models, and {min_rows} with at least one label among them are required",
        )
    baseline = replace(held_out, y_pred=champion_y_pred)
    bootstrap = PairedBootstrap(candidate.taxonomy, baseline, held_out)
    difference = bootstrap.compare_objective(champion.objective)
    # Format 1 merged the labels of documents with one legacy hash, so theirs differ by design.
    checked = baseline[np.flatnonzero(~np.isin(baseline.hashes, ambiguous_hashes))]
    if len(checked) and (failure := _check_labels(champion, checked)):
        return PromotionDecision(False, failure)
    scope = f"{len(rows):,} validation rows"
    if len(rows) < len(predictions):
        scope += f" (of {len(predictions):,}; the others are not held out from both models)"
    reason = f"mean {OBJECTIVE_NAMES[champion.objective]} on {scope} is {difference}"
    return PromotionDecision(difference.gain > 0, reason, was_scored=True)


def _check_labels(champion: Classifier, predictions: StoredPredictions) -> str | None:
    """Return why the labels of the compared rows look corrupt, if they do.

    `predictions` has the candidate's true labels and the champion's predictions. Both models are
    scored on those labels, so misaligned ones would favor the model that was trained on them.
    """
    stored = champion.provenance.predictions[VALIDATION]
    indices = find_hash_indices(stored.hashes, predictions.hashes)
    shared_rows = np.flatnonzero(indices >= 0)
    differences = stored.y_true[indices[shared_rows]] != predictions.y_true[shared_rows]
    relabeled_count = np.count_nonzero(differences.sum(axis=1))
    if relabeled_count > _MAX_RELABELED_FRACTION * len(shared_rows):
        return (
            f"{relabeled_count:,} of {len(shared_rows):,} shared validation rows have different "
            "labels than in the champion's data. Check that the labels are aligned with the texts"
        )
    # Micro-F1 does not depend on which rare nodes a sample happens to contain.
    expected, actual = (
        ConfusionCounts.from_matrices(rows.y_true.toarray(), rows.y_pred.toarray()).sum_nodes()
        for rows in (stored, predictions)
    )
    if actual.macro_f1 < _MIN_RETAINED_FRACTION * expected.macro_f1:
        return (
            f"the champion's micro-F1 falls from {expected.macro_f1:.3f} on its own validation "
            f"rows to {actual.macro_f1:.3f} on these. Check that the labels are aligned "
            "with the texts"
        )
    return None


def _compare_with_version(
    candidate: Classifier, champion: ModelVersion | None, validation_texts: Sequence[str] | None
) -> PromotionDecision:
    if champion is None:
        return PromotionDecision(True, "no version had the alias")
    logger.info(f"Comparing with the {CHAMPION_ALIAS}, version {champion.version}")
    try:
        champion_classifier = load_classifier(champion.uri)
    except InputError as error:
        reason = f"version {champion.version} cannot be loaded. {str(error).rstrip('.')}"
        return PromotionDecision(False, reason)
    decision = compare_with_champion(candidate, champion_classifier, validation_texts)
    return replace(decision, reason=f"compared with version {champion.version}, {decision.reason}")


def _predict_held_out_rows(
    champion: Classifier, predictions: StoredPredictions, texts: Sequence[str] | None
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return the rows of `predictions` that are held out from the champion, and its `y_pred`.

    Its stored validation predictions predate any refit, so they are reused. It predicts only rows
    that it was never fitted on and that were not in its test split.
    """
    provenance = champion.provenance
    stored = provenance.predictions[VALIDATION]
    indices = find_hash_indices(stored.hashes, predictions.hashes)
    stored_rows = np.flatnonzero(indices >= 0)
    stored_y_pred = stored.y_pred[indices[stored_rows]]
    if texts is None:
        return stored_rows, stored_y_pred
    excluded_hashes = np.concatenate([provenance.fitted_hashes, provenance.split_hashes[TEST]])
    new_rows = np.flatnonzero((indices < 0) & ~np.isin(predictions.hashes, excluded_hashes))
    new_texts = [texts[row] for row in new_rows.tolist()]
    examples = LabeledTexts(new_texts, predictions.y_true[new_rows].toarray())
    new_y_pred = sparse.csr_array(champion.evaluate(examples).y_pred)
    return np.concatenate([stored_rows, new_rows]), sparse.vstack(
        [stored_y_pred, new_y_pred], "csr"
    )


def _verify_stored_model(
    model_version: ModelVersion, classifier: Classifier, validation_texts: Sequence[str] | None
) -> str | None:
    """Run the stored model in a new process, and return the reason if it fails.

    Predictions are compared only with `validation_texts`. The `promote` command has none, and
    there the code that the model carries may be of another release.
    """
    logger.info("Verifying the model in a new process")
    preprocessor = classifier.preprocessor
    fallback = classifier.taxonomy.names if preprocessor.reads_text else [EXAMPLE_SPARSE_FEATURES]
    texts = validation_texts or fallback
    documents = preprocessor.to_frame(texts[:: math.ceil(len(texts) / _MAX_VERIFIED_TEXTS)])
    with registry.download_model(model_version.uri) as directory:
        try:
            actual_rows = registry.predict_in_subprocess(directory, documents)
        except InputError as error:
            return f"it failed in a new process: {error}"
    if validation_texts is None:
        return None
    expected_rows = classifier.predict(documents).to_dict("records")
    mismatch_count = sum(
        actual["labels"] != expected["labels"]
        or not np.allclose(actual["scores"], expected["scores"], atol=_SCORE_TOLERANCE)
        for actual, expected in zip(actual_rows, expected_rows, strict=True)
    )
    if not mismatch_count:
        return None
    registry.set_version_tags(model_version, {_MISMATCH_TAG: "true"})
    return f"in a new process its predictions differ for {mismatch_count} of {len(documents)} texts"
