"""Hashes of a model's training corpus, so that it is never evaluated on what it was fitted on."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from hdlflow.corpus.hashing import (
    HashPairs,
    compute_legacy_pairs,
    create_empty_pairs,
    to_legacy_hashes,
)
from hdlflow.corpus.preprocessing import Preprocessor
from hdlflow.corpus.splits import SPLITS, TEST, TRAIN, VALIDATION
from hdlflow.io.storage import compute_digest
from hdlflow.metrics.stored_predictions import StoredPredictions, compute_labeled_keys
from hdlflow.models.base import LabeledTexts
from hdlflow.taxonomy.hierarchy import Taxonomy

_HASHES_FILE = "seen.npz"
_PREDICTIONS_FILE = "{split}_answers.npz"


@dataclass(frozen=True, repr=False)
class TrainingProvenance:
    """The documents that a model was trained and evaluated on, without their texts.

    Attributes:
        split_hashes: The text hashes of each split.
        fitted_hashes: The text hashes of the documents that the model was fitted on.
        predictions: The predictions for each held-out split, always by a model that was not fitted
            on it. A refit adds the validation split to `fitted_hashes` and leaves these unchanged.
            After cross-validation, the validation predictions cover the training rows too.
        legacy_pairs: The legacy hashes that differ from the hashes above. A model whose
            preprocessor `uses_legacy_hashes` has legacy hashes throughout, and no pairs.
    """

    split_hashes: dict[str, np.ndarray]
    fitted_hashes: np.ndarray
    predictions: dict[str, StoredPredictions]
    legacy_pairs: HashPairs = field(default_factory=create_empty_pairs)

    @property
    def all_hashes(self) -> np.ndarray:
        """The text hashes of all splits."""
        return np.concatenate(list(self.split_hashes.values()))

    @classmethod
    def from_training(
        cls, train: LabeledTexts, validation: LabeledTexts, y_pred: np.ndarray
    ) -> Self:
        """Record both splits, and the predictions `y_pred` for `validation`."""
        hashes = {TRAIN: train.hashes, VALIDATION: validation.hashes, TEST: np.empty(0, np.uint64)}
        digest = compute_corpus_digest([train, validation])
        stored = StoredPredictions.from_dense(validation.hashes, validation.y_true, y_pred, digest)
        return cls(hashes, train.hashes, {VALIDATION: stored})

    def with_test_split(
        self, test: LabeledTexts, y_pred: np.ndarray | None, corpus_digest: str
    ) -> Self:
        """Add the test split, its predictions unless it is empty, and the whole corpus's digest."""
        predictions = {
            VALIDATION: replace(self.predictions[VALIDATION], corpus_digest=corpus_digest)
        }
        if y_pred is not None:
            predictions[TEST] = StoredPredictions.from_dense(
                test.hashes, test.y_true, y_pred, corpus_digest
            )
        split_hashes = self.split_hashes | {TEST: test.hashes}
        return replace(self, split_hashes=split_hashes, predictions=predictions)

    def with_legacy_hashes(
        self, parts: Iterable[LabeledTexts], preprocessor: Preprocessor, taxonomy: Taxonomy
    ) -> Self:
        """Add the legacy hashes of `parts`, which are all splits of the training corpus."""
        pairs = np.hstack(
            [
                compute_legacy_pairs(part.texts, part.hashes, preprocessor, taxonomy)
                for part in parts
            ]
        )
        predictions = {
            split: stored.with_legacy_pairs(pairs) for split, stored in self.predictions.items()
        }
        provenance = replace(self, predictions=predictions, legacy_pairs=pairs)
        return provenance.to_legacy() if preprocessor.uses_legacy_hashes else provenance

    def to_legacy(self) -> Self:
        """Return a copy with legacy hashes, to match it with a model or data set of format 1."""
        pairs = self.legacy_pairs
        return type(self)(
            {split: to_legacy_hashes(hashes, pairs) for split, hashes in self.split_hashes.items()},
            to_legacy_hashes(self.fitted_hashes, pairs),
            {split: stored.to_legacy() for split, stored in self.predictions.items()},
        )

    def find_ambiguous_legacy_hashes(self) -> np.ndarray:
        """Return the legacy hashes that several distinct documents share."""
        legacy_hashes = to_legacy_hashes(np.unique(self.all_hashes), self.legacy_pairs)
        unique_hashes, counts = np.unique(legacy_hashes, return_counts=True)
        return unique_hashes[counts > 1]

    def save(self, directory: Path) -> None:
        """Write the hashes and the predictions to a classifier's directory."""
        path = directory / _HASHES_FILE
        arrays = self.split_hashes | {
            "fitted": self.fitted_hashes,
            "legacy_pairs": self.legacy_pairs,
        }
        np.savez(path, allow_pickle=False, **arrays)
        for split, predictions in self.predictions.items():
            predictions.save(directory / _PREDICTIONS_FILE.format(split=split))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the files that `save` wrote."""
        paths = {split: directory / _PREDICTIONS_FILE.format(split=split) for split in SPLITS}
        predictions = {
            split: StoredPredictions.load(path) for split, path in paths.items() if path.exists()
        }
        with np.load(directory / _HASHES_FILE) as hashes:
            split_hashes = {split: hashes[split] for split in SPLITS}
            legacy_pairs = hashes.get("legacy_pairs", create_empty_pairs())
            return cls(split_hashes, hashes["fitted"], predictions, legacy_pairs)


def compute_corpus_digest(parts: Iterable[LabeledTexts]) -> str:
    """Return a digest of the texts and labels that depends on neither their order nor split."""
    keys = np.concatenate([compute_labeled_keys(part.hashes, part.y_true) for part in parts])
    return compute_digest(np.sort(keys).tobytes())
