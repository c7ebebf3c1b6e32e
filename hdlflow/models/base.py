"""The interface of every fitted model, and the labeled input of every trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

import numpy as np

from hdlflow.corpus.hashing import hash_texts
from hdlflow.corpus.preprocessing import join_text_columns
from hdlflow.errors import InputError
from hdlflow.io.storage import compute_digest
from hdlflow.taxonomy.hierarchy import Taxonomy

if TYPE_CHECKING:
    from hdlflow.corpus.dataset import Dataset
    from hdlflow.features.encoder import Encoder
    from hdlflow.features.word_vectors import WordVectors

# Shape (n_documents, n_nodes), float32, from 0 (ruled out) to 1.
type ScoreMatrix = np.ndarray
type EmbeddingSource = Encoder | WordVectors

# Imported on demand, because a served model installs only the libraries of its family.
_MODEL_CLASSES = {
    "svm": "hdlflow.models.svm.model:SvmModel",
    "shared": "hdlflow.models.shared_encoder.model:SharedEncoderModel",
    "networks": "hdlflow.models.hdltex.model:HdltexModel",
    "ensemble": "hdlflow.models.ensemble.model:EnsembleModel",
}


@dataclass(frozen=True)
class Capabilities:
    """The properties of a model that callers branch on, instead of on its family.

    Attributes:
        requirements: Packages that scoring needs, in addition to those of every model.
        prunes_subtrees: Whether `node_thresholds` changes what `predict_scores` computes.
        runs_networks: Whether scoring is multithreaded or costly enough to limit requests.
        outputs_probabilities: Whether the scores are probabilities without calibration.
        predicts_unseen_nodes: Whether a node without training documents can be predicted.
    """

    requirements: tuple[str, ...] = ()
    prunes_subtrees: bool = False
    runs_networks: bool = False
    outputs_probabilities: bool = False
    predicts_unseen_nodes: bool = False


class Model(Protocol):
    """A fitted model that scores texts. `family` is a stored key and never changes."""

    family: ClassVar[str]

    @property
    def taxonomy(self) -> Taxonomy:
        """The taxonomy whose nodes are the columns of the score matrix."""

    @property
    def capabilities(self) -> Capabilities:
        """What the model needs and what it can do."""

    @property
    def encoder(self) -> EmbeddingSource | None:
        """The source of dense text embeddings, or None if the model has only sparse features."""

    def predict_scores(
        self, texts: Sequence[str], node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Score one or more preprocessed texts.

        With `node_thresholds`, of shape (n_nodes,), a model that prunes subtrees may return 0
        for the descendants of a node that scores below its threshold.
        """

    def with_cache(self, enabled: bool) -> Self:
        """Return the model with caching of costly steps on or off; `self` if nothing changes."""

    def save(self, directory: Path) -> None:
        """Write the model, without its taxonomy, to an existing directory."""

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read a model that `save` wrote. Its caching is off."""


def load_model(family: str, directory: Path, taxonomy: Taxonomy) -> Model:
    """Load the model of `family` from `directory`, importing only that family's modules."""
    if family not in _MODEL_CLASSES:
        supported = ", ".join(_MODEL_CLASSES)
        raise InputError(f"{directory} has the unknown family {family!r}; supported: {supported}.")
    return resolve_name(_MODEL_CLASSES[family]).load(directory, taxonomy)


@dataclass(frozen=True, repr=False)
class LabeledTexts:
    """Preprocessed texts and their labels.

    `y_true` is a boolean matrix of shape (n_documents, n_nodes) that includes ancestors.
    """

    texts: list[str]
    y_true: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset, split: str) -> LabeledTexts:
        """Collect the labeled documents of one split."""
        rows = dataset.get_labeled_rows(split)
        return cls(join_text_columns(rows), dataset.taxonomy.encode(rows["labels"]))

    def __repr__(self) -> str:
        return f"LabeledTexts(documents={len(self)}, nodes={self.y_true.shape[1]})"

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: np.ndarray) -> LabeledTexts:
        return LabeledTexts([self.texts[row] for row in rows.tolist()], self.y_true[rows])

    def __add__(self, other: LabeledTexts) -> LabeledTexts:
        return LabeledTexts(self.texts + other.texts, np.vstack([self.y_true, other.y_true]))

    @cached_property
    def hashes(self) -> np.ndarray:
        """The hash of each text, of shape (n_documents,)."""
        return hash_texts(self.texts)

    @cached_property
    def digest(self) -> str:
        """A digest of all texts and labels."""
        return compute_digest(*self.texts, np.packbits(self.y_true).tobytes())
