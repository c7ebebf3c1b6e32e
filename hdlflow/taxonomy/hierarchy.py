"""The label hierarchy, a tree or DAG, and the matrix operations along its edges."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.errors import InputError
from hdlflow.io.storage import compute_digest

# The index of the implicit parent of the top-level nodes.
ROOT = -1
MAX_NODES = 200_000
MAX_EDGES = 1_000_000
MAX_DEPTH = 100


class TopologicalLayer(NamedTuple):
    """The nodes that have the same longest distance from the root.

    `nodes` are consecutive node indices. `edges` are the indices, in `Taxonomy.edges`, of their
    incoming edges, and those of `nodes[i]` start at `edges[edge_offsets[i]]`.
    """

    nodes: np.ndarray
    edges: np.ndarray
    edge_offsets: np.ndarray


class Taxonomy:
    """A tree or directed acyclic graph (DAG) of labels.

    Nodes are sorted topologically, parents before children, regardless of the order of `rows`.
    That order is the column order of every `(n_documents, n_nodes)` matrix.

    Parameters
    ----------
    rows : iterable of (id, parent, name)
        One row of strings for each edge. The parent of a top-level node is "". An empty name
        defaults to the id.
    scheme : {"jel", None}, default=None
        The classification scheme whose label spellings and preprocessing apply.
    aliases : dict of str to list of str, default=None
        Other spellings of labels, such as URIs, synonyms and deprecated ids, with their node ids.

    Attributes
    ----------
    ids, names : list of str
        The id and the name of each node.
    index : dict of str to int
        The index of each id.
    parents : list of list of int
        The indices of each node's parents.
    levels : ndarray of shape (n_nodes,)
        Each node's shortest distance from the root, starting at 1. In a DAG, a parent's level can
        therefore be as deep as its child's.
    depth : int
        The maximum level.
    """

    def __init__(
        self,
        rows: Iterable[Sequence[str]],
        scheme: str | None = None,
        aliases: dict[str, list[str]] | None = None,
    ) -> None:
        self.scheme = scheme
        self.aliases = aliases or {}
        parent_ids: dict[str, set[str]] = {}
        names: dict[str, str] = {}
        for edge_count, (node_id, parent_id, name) in enumerate(rows, start=1):
            parent_ids.setdefault(node_id, set()).update([parent_id] if parent_id else [])
            if name and names.setdefault(node_id, name) != name:
                raise InputError(
                    f"Node {node_id!r} has two names: {names[node_id]!r} and {name!r}."
                )
            if len(parent_ids) > MAX_NODES or edge_count > MAX_EDGES:
                raise InputError(
                    f"The taxonomy exceeds the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges."
                )
        layers = _sort_topologically(parent_ids)

        self.ids = [node_id for layer in layers for node_id in layer]
        self.index = {node_id: node for node, node_id in enumerate(self.ids)}
        self.names = [names.get(node_id, node_id) for node_id in self.ids]
        self.parents = [sorted(self.index[p] for p in parent_ids[node_id]) for node_id in self.ids]
        self.levels = np.ones(len(self.ids), dtype=int)
        for node, parents in enumerate(self.parents):
            self.levels[node] += min(self.levels[parents], default=0)
        self.depth = int(self.levels.max())
        self._layer_sizes = [len(layer) for layer in layers]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Taxonomy(nodes={len(self)}, depth={self.depth})"

    def to_rows(self) -> list[tuple[str, str, str]]:
        """Return (id, parent, name) for each edge, in node order."""
        return [
            (self.ids[child], "" if parent == ROOT else self.ids[parent], self.names[child])
            for child, parent in sorted(self.edges[:, ::-1].tolist())
        ]

    def to_manifest(self) -> dict[str, Any]:
        """Return the JSON value that data sets and models store."""
        return {"rows": self.to_rows(), "scheme": self.scheme, "aliases": self.aliases}

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        """Create the taxonomy from a result of `to_manifest`."""
        return cls(manifest["rows"], manifest["scheme"], manifest.get("aliases"))

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each edge, with the columns `id`, `parent` and `name`."""
        return pd.DataFrame(self.to_rows(), columns=["id", "parent", "name"])

    @cached_property
    def digest(self) -> str:
        """A hash of the ids, edges and names."""
        return compute_digest(json.dumps(self.to_rows()))

    @cached_property
    def structure_digest(self) -> str:
        """A hash of the ids and edges, which is unchanged when a node is renamed."""
        return compute_digest(json.dumps([row[:2] for row in self.to_rows()]))

    @cached_property
    def edges(self) -> np.ndarray:
        """Sorted (parent, child) indices, `(n_edges, 2)`. Top-level nodes have parent `ROOT`."""
        pairs = [(p, node) for node, parents in enumerate(self.parents) for p in parents or [ROOT]]
        return np.array(sorted(pairs))

    @cached_property
    def child_edges(self) -> dict[int, slice]:
        """The slice of `edges` that leaves each parent, `ROOT` first."""
        parents, starts = np.unique(self.edges[:, 0], return_index=True)
        spans = pairwise([*starts.tolist(), len(self.edges)])
        return {parent: slice(*span) for parent, span in zip(parents.tolist(), spans, strict=True)}

    @cached_property
    def topological_layers(self) -> list[TopologicalLayer]:
        """The nodes in layers from the top down, each node in a later layer than its parents."""
        order = np.argsort(self.edges[:, 1], kind="stable")
        layer_ends = np.searchsorted(self.edges[order, 1], np.cumsum(self._layer_sizes))
        layers = []
        for edges in np.split(order, layer_ends[:-1]):
            nodes, edge_offsets = np.unique(self.edges[edges, 1], return_index=True)
            layers.append(TopologicalLayer(nodes, edges, edge_offsets))
        return layers

    @cached_property
    def ancestor_matrix(self) -> sparse.csr_array:
        """A boolean `(n_nodes, n_nodes)` matrix whose row i marks node i and its ancestors."""
        ancestors: list[set[int]] = []
        for node, parents in enumerate(self.parents):
            ancestors.append({node}.union(*(ancestors[parent] for parent in parents)))
        return self._build_indicator_matrix(ancestors)

    @cached_property
    def parent_matrix(self) -> sparse.csr_array:
        """A boolean `(n_nodes, n_nodes)` matrix whose row i marks the parents of node i."""
        return self._build_indicator_matrix(self.parents)

    @cached_property
    def leaves(self) -> np.ndarray:
        """The indices of the nodes without children."""
        return np.setdiff1d(np.arange(len(self)), self.edges[:, 0])

    def get_name_with_parents(self, node: int) -> str:
        """Return the name of `node` followed by the names of its parents."""
        return " ".join(self.names[index] for index in (node, *self.parents[node]))

    def get_level_nodes(self, level: int) -> np.ndarray:
        """Return the indices of the nodes at `level`."""
        return np.flatnonzero(self.levels == level)

    def get_child_level(self, parent: int) -> int:
        """Return the level that the local classifier of `parent` predicts: 1 for `ROOT`."""
        return 1 if parent == ROOT else int(self.levels[parent]) + 1

    def encode(self, label_lists: Iterable[Iterable[str]]) -> np.ndarray:
        """Convert lists of ids to a boolean `(n_documents, n_nodes)` matrix, adding ancestors."""
        return self.encode_sparse(label_lists).toarray()

    def encode_sparse(self, label_lists: Iterable[Iterable[str]]) -> sparse.csr_array:
        """Return the result of `encode` as a sparse matrix."""
        node_sets = ({self.index[label] for label in labels} for labels in label_lists)
        return self._build_indicator_matrix(node_sets) @ self.ancestor_matrix

    def get_ancestor_indices(self, node: int) -> list[int]:
        """Return the indices of `node` and its ancestors, in ascending order."""
        matrix = self.ancestor_matrix
        return matrix.indices[matrix.indptr[node] : matrix.indptr[node + 1]].tolist()

    def get_ancestor_ids(self, node_id: str) -> list[str]:
        """Return the ids of the ancestors of `node_id`, excluding the node itself."""
        return [self.ids[index] for index in self.get_ancestor_indices(self.index[node_id])[:-1]]

    def get_path(self, node: int, scores: np.ndarray) -> list[int]:
        """Return the path from the top level to `node`, through the highest-scoring parents.

        `scores` has shape `(n_nodes,)`.
        """
        path = [node]
        while parents := self.parents[path[0]]:
            path.insert(0, max(parents, key=scores.__getitem__))
        return path

    def select_most_specific(self, y: np.ndarray) -> np.ndarray:
        """Return the boolean `(n_documents, n_nodes)` matrix `y` without parents of its nodes."""
        implied = (sparse.csr_array(y) @ self.parent_matrix).toarray()
        return np.greater(y, implied, out=implied)

    def count_most_specific(self, y: sparse.csr_array) -> np.ndarray:
        """Count each document's most specific nodes. `y` is a result of `encode_sparse`."""
        return y.sum(axis=1) - (y @ self.parent_matrix).sum(axis=1)

    def cap_by_parents(self, values: np.ndarray) -> np.ndarray:
        """Limit each node's value to the minimum of its parents' values, top down and in place.

        `values` has shape `(n_documents, n_nodes)`. For booleans, a node remains true only if all
        of its ancestors are true.
        """
        for nodes, edges, edge_offsets in self.topological_layers[1:]:
            parent_values = values.take(self.edges[edges, 0], axis=1)
            if len(edges) > len(nodes):
                parent_values = np.minimum.reduceat(parent_values, edge_offsets, axis=1)
            layer_values = values[:, nodes[0] : nodes[-1] + 1]
            np.minimum(layer_values, parent_values, out=layer_values)
        return values

    def propagate_to_ancestors(self, values: np.ndarray) -> np.ndarray:
        """Set each node's value to the maximum over itself and its descendants, in place.

        `values` has shape `(n_documents, n_nodes)`.
        """
        for parent, edges in reversed(self.child_edges.items()):
            if parent != ROOT:
                values[:, parent] = values[:, [parent, *self.edges[edges, 1]]].max(axis=1)
        return values

    def _build_indicator_matrix(self, node_sets: Iterable[Iterable[int]]) -> sparse.csr_array:
        indices: list[int] = []
        indptr = [0]
        for nodes in node_sets:
            indices += sorted(nodes)
            indptr.append(len(indices))
        arrays = np.ones(len(indices), dtype=bool), np.array(indices, dtype=int), indptr
        return sparse.csr_array(arrays, shape=(len(indptr) - 1, len(self)))


def _sort_topologically(parent_ids: dict[str, set[str]]) -> list[list[str]]:
    """Group the node ids by their longest distance from the root."""
    if not parent_ids:
        raise InputError("The taxonomy has no nodes.")
    for node_id, parents in parent_ids.items():
        if missing := [parent for parent in parents if parent not in parent_ids]:
            raise InputError(f"Node {node_id!r} has the parent {min(missing)!r}, which has no row.")
    sorter = TopologicalSorter(parent_ids)
    try:
        sorter.prepare()
    except CycleError as error:
        raise InputError(f"The taxonomy has a cycle: {' > '.join(error.args[1])[:500]}.") from None
    layers = []
    while sorter.is_active():
        layers.append(sorted(sorter.get_ready()))
        sorter.done(*layers[-1])
        if len(layers) > MAX_DEPTH:
            raise InputError(f"The taxonomy exceeds the maximum depth of {MAX_DEPTH} levels.")
    return layers
