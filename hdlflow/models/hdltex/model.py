"""Inputs, scoring and storage of the paper's tree of networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self, cast

import numpy as np
from scipy import sparse
from scipy.special import expit

from hdlflow.features.tfidf import TfidfVectorizer
from hdlflow.features.word_vectors import WordVectors
from hdlflow.io.storage import compute_digest, read_json, write_json
from hdlflow.models import edges
from hdlflow.models.base import Capabilities, ScoreMatrix
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.onnx_session import OnnxSession
from hdlflow.runtime.parallel import parallel_map
from hdlflow.taxonomy.hierarchy import Taxonomy

MAX_TOKENS = 500
# With this much leading padding, the CNN's first pooled position covers only padding.
_MIN_PADDING = 11
# Padding is omitted in whole windows of the CNN's first two pooling layers, 5 x 5 tokens.
_LENGTH_MULTIPLE = 25
_BATCH_SIZES = {"cnn": 8, "rnn": 48, "dnn": 256}

# CNNs and RNNs read sequences of word vectors; DNNs read TF-IDF.
type NetworkVectorizer = WordVectors | TfidfVectorizer
type NetworkInputs = SequenceInputs | TfidfInputs


@dataclass(frozen=True, repr=False)
class SequenceInputs:
    """Each text's token ids, which index `table`, of shape (n_tokens, n_dimensions)."""

    table: np.ndarray
    token_ids: Sequence[np.ndarray]

    def get_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the token count of each of `rows`."""
        return np.array([len(self.token_ids[row]) for row in rows])

    def get_batch(self, rows: np.ndarray) -> np.ndarray:
        """Return (n_rows, n_positions, n_dimensions), left-padded only as far as is needed."""
        min_length = self.get_lengths(rows).max() + _MIN_PADDING
        length = min(math.ceil(min_length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, MAX_TOKENS)
        batch = np.zeros((len(rows), length, self.table.shape[1]), dtype=np.float32)
        for index, row in enumerate(rows):
            batch[index, length - len(self.token_ids[row]) :] = self.table[self.token_ids[row]]
        return batch


@dataclass(frozen=True, repr=False)
class TfidfInputs:
    """A TF-IDF matrix of shape (n_documents, n_terms)."""

    matrix: sparse.csr_array

    def get_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return 1 for each of `rows`: TF-IDF rows need no padding."""
        return np.ones(len(rows))

    def get_batch(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` as a dense matrix."""
        return self.matrix[rows].toarray()


def build_inputs(vectorizer: NetworkVectorizer, texts: Sequence[str]) -> NetworkInputs:
    """Convert texts to a source of input batches."""
    if isinstance(vectorizer, TfidfVectorizer):
        return TfidfInputs(vectorizer.transform(texts))
    return SequenceInputs(vectorizer.float32_table, vectorizer.tokenize(texts))


def get_network_type(parent: int, network_types: Sequence[str], taxonomy: Taxonomy) -> str:
    """Return the type of `parent`'s network. The last of `network_types` covers deeper levels."""
    return network_types[min(taxonomy.get_child_level(parent), len(network_types)) - 1]


@dataclass(frozen=True, repr=False)
class NetworkGroup:
    """All networks of one type: one graph that takes weights as inputs, and each parent's weights.

    Attributes:
        weight_shapes: The shape of each weight input of the graph, by name.
        weights: For each parent, a float16 vector: its weight inputs, in that order.
        logit_cache: Logits of shape (n_documents, n_edges), NaN where not yet computed, by digest
            of the texts; None if caching is off. Models that share a group share its cache.
    """

    network_type: str
    vectorizer: NetworkVectorizer
    session: OnnxSession
    weight_shapes: dict[str, list[int]]
    weights: dict[int, np.ndarray]
    logit_cache: dict[str, np.ndarray] | None = None

    def compute_logits(self, parent: int, inputs: NetworkInputs, rows: np.ndarray) -> np.ndarray:
        """Run `parent`'s network on `rows`. Returns shape (n_rows, max_children)."""
        shapes = self.weight_shapes
        offsets = np.cumsum([math.prod(shape) for shape in shapes.values()])
        parts = np.split(self.weights[parent].astype(np.float32), offsets[:-1])
        feed = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

        def run_batch(batch: np.ndarray) -> np.ndarray:
            return self.session.run(feed | {self.session.input_names[0]: inputs.get_batch(batch)})

        order = np.argsort(inputs.get_lengths(rows), kind="stable")
        batch_count = math.ceil(len(rows) / _BATCH_SIZES[self.network_type])
        logits = parallel_map(run_batch, np.array_split(rows[order], batch_count))
        return np.concatenate(list(logits))[np.argsort(order)]


@dataclass(frozen=True, repr=False)
class HdltexModel:
    """A CNN, RNN or DNN for each parent, run from the top down.

    Attributes:
        network_types: "cnn", "rnn" or "dnn" for each level.
        groups: The networks, by type.
        fixed_logits: Shape (n_edges,), added to the logits; see `compute_fixed_logits`.
        pruning_thresholds: Shape (n_nodes,). The subtree of a node that scores below its entry is
            pruned even without `node_thresholds`: running every network on every document would
            cost many times more, for scores near 0.
    """

    family: ClassVar[str] = "networks"
    capabilities: ClassVar[Capabilities] = Capabilities(
        ("onnxruntime", "tokenizers"), prunes_subtrees=True, runs_networks=True
    )

    taxonomy: Taxonomy
    network_types: tuple[str, ...]
    groups: dict[str, NetworkGroup]
    fixed_logits: np.ndarray
    pruning_thresholds: np.ndarray

    def __repr__(self) -> str:
        return f"HdltexModel(nodes={len(self.taxonomy)}, network_types={self.network_types})"

    @property
    def encoder(self) -> WordVectors | None:
        """The word vectors of the CNNs and RNNs, or None if there are only DNNs."""
        vectorizers = (group.vectorizer for group in self.groups.values())
        return next((item for item in vectorizers if isinstance(item, WordVectors)), None)

    def with_cache(self, enabled: bool) -> Self:
        """Return the model with its in-memory logit cache on or off."""
        if all((group.logit_cache is not None) == enabled for group in self.groups.values()):
            return self
        groups = {
            network_type: replace(group, logit_cache={} if enabled else None)
            for network_type, group in self.groups.items()
        }
        return replace(self, groups=groups)

    def predict_scores(
        self, texts: Sequence[str], node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Score texts, pruning by `node_thresholds` if possible, else by `pruning_thresholds`."""
        # A lower node threshold would expand subtrees that are 0 in the full score matrix.
        if node_thresholds is not None and (node_thresholds >= self.pruning_thresholds).all():
            return self.score_top_down(texts, edges.build_threshold_filter(node_thresholds)).scores
        return self.score_top_down(texts, self.select_expanded).scores

    def predict_local_scores(self, texts: Sequence[str]) -> ScoreMatrix:
        """Return each node's score conditional on its parents."""
        edge_scores = self.score_top_down(texts, self.select_expanded).edge_scores
        return edges.compute_local_scores(self.taxonomy, edge_scores)

    def select_expanded(self, nodes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Filter by `pruning_thresholds`, but keep each row's best node, so it reaches a leaf."""
        is_best = scores == scores.max(axis=1, keepdims=True)
        return (scores >= self.pruning_thresholds[nodes]) | is_best

    def score_top_down(
        self, texts: Sequence[str], expand: edges.ExpansionFilter
    ) -> edges.TopDownScores:
        """Run the root's network, and those of the parents that `expand` selects."""
        taxonomy = self.taxonomy
        inputs, edge_logits = {}, {}
        for name, group in self.groups.items():
            inputs[name] = build_inputs(group.vectorizer, texts)
            logits = np.full((len(texts), len(taxonomy.edges)), np.nan, dtype=np.float32)
            if group.logit_cache is not None:
                logits = group.logit_cache.setdefault(compute_digest(*texts), logits)
            edge_logits[name] = logits

        def score_children(parent: int, rows: np.ndarray) -> np.ndarray:
            name = get_network_type(parent, self.network_types, taxonomy)
            child_edges = taxonomy.child_edges[parent]
            group, logits = self.groups[name], edge_logits[name][:, child_edges]
            new_rows = rows[np.isnan(logits[rows, 0])]
            if parent not in group.weights:
                logits[rows] = 0
            elif len(new_rows):
                new_logits = group.compute_logits(parent, inputs[name], new_rows)
                logits[new_rows] = new_logits[:, : logits.shape[1]]
            bar.update()
            return expit(logits[rows] + self.fixed_logits[child_edges])

        with create_progress_bar("Running networks", len(taxonomy.child_edges), "nodes") as bar:
            return edges.score_top_down(taxonomy, len(texts), score_children, expand)

    def save(self, directory: Path) -> None:
        """Write each group's vectorizer and graph, and the weights that this model uses."""
        stored = {}
        for name, group in self.groups.items():
            weights = {
                parent: parent_weights
                for parent, parent_weights in group.weights.items()
                if get_network_type(parent, self.network_types, self.taxonomy) == name
            }
            group.vectorizer.save(directory)
            (directory / f"{name}.onnx").write_bytes(cast(bytes, group.session.graph))
            np.save(directory / f"{name}.npy", np.array(list(weights.values())))
            stored[name] = {"shapes": group.weight_shapes, "parents": list(weights)}
        write_json(directory / "tree.json", {"kinds": self.network_types, "networks": stored})
        np.save(directory / "settled.npy", self.fixed_logits)
        np.save(directory / "floors.npy", self.pruning_thresholds)

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read a model that `save` wrote."""
        settings = read_json(directory / "tree.json")
        vectors = WordVectors.load(directory) if {"cnn", "rnn"} & set(settings["kinds"]) else None
        groups = {}
        for name, stored in settings["networks"].items():
            vectorizer = vectors if vectors and name != "dnn" else TfidfVectorizer.load(directory)
            session = OnnxSession((directory / f"{name}.onnx").read_bytes())
            weights = dict(zip(stored["parents"], np.load(directory / f"{name}.npy"), strict=True))
            groups[name] = NetworkGroup(name, vectorizer, session, stored["shapes"], weights)
        fixed_logits = np.load(directory / "settled.npy")
        pruning_thresholds = np.load(directory / "floors.npy")
        return cls(taxonomy, tuple(settings["kinds"]), groups, fixed_logits, pruning_thresholds)
