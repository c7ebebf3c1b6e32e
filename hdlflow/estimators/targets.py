"""Convert between the forms of `y` that estimators accept and the nodes of a taxonomy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.corpus.labels import LabelParser
from hdlflow.errors import InputError
from hdlflow.io.columns import is_missing
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.taxonomy.paths import build_path_taxonomy, is_mostly_paths


@dataclass(frozen=True, repr=False)
class TargetFormat:
    """The form in which `y` was passed, which is also the form of the predictions.

    `classes` has the label of each column of `predict_proba`, and `node_indices` its node.
    """

    taxonomy: Taxonomy
    layout: Literal["lists", "single", "indicator"]
    classes: np.ndarray
    node_indices: np.ndarray

    @classmethod
    def from_taxonomy(cls, taxonomy: Taxonomy) -> Self:
        """Return the format of label lists, whose classes are all node ids."""
        return cls(taxonomy, "lists", np.array(taxonomy.ids), np.arange(len(taxonomy)))

    def decode(self, node_ids: Sequence[list[str]]) -> Any:
        """Convert each document's predicted node ids to this format."""
        if self.layout == "indicator":
            return self.taxonomy.encode(node_ids)[:, self.node_indices].astype(int)
        ids = [self.taxonomy.ids[index] for index in self.node_indices]
        class_by_id = dict(zip(ids, self.classes.tolist(), strict=True))
        labels = [[class_by_id[node_id] for node_id in row] for row in node_ids]
        return np.array([row[0] for row in labels]) if self.layout == "single" else labels


def parse_targets(y: Any, taxonomy: Taxonomy | None) -> tuple[TargetFormat, list[list[str]]]:
    """Return the format of `y` and each document's node ids.

    Without a `taxonomy`, labels that are paths define a tree, and other labels a flat taxonomy.
    """
    if y is None or isinstance(y, str):
        raise InputError(f"`y` must be label lists or an indicator matrix, got {y!r}.")
    if _is_indicator_matrix(y):
        return _parse_indicator_matrix(y, taxonomy)
    cells = y.squeeze(axis=1).tolist() if isinstance(y, pd.DataFrame) else list(y)
    rows = [_to_label_list(cell, index) for index, cell in enumerate(cells)]
    is_single_label = all(map(np.isscalar, cells)) and all(len(row) == 1 for row in rows)
    names = [[str(label) for label in row] for row in rows]
    if taxonomy is None and not is_mostly_paths(names):
        classes = np.unique([label for row in rows for label in row])
        return _build_format("single" if is_single_label else "lists", classes, None), names
    taxonomy = taxonomy or build_path_taxonomy(names)
    parser = LabelParser(taxonomy)
    parsed_rows = [parser.parse(row) for row in names]
    for index, parsed in enumerate(parsed_rows):
        if parsed.unknown_labels:
            raise InputError(
                f"y[{index}] has {parsed.unknown_labels[0]!r}, which is not in the taxonomy."
            )
    node_ids = [parsed.node_ids or [] for parsed in parsed_rows]
    if not is_single_label or any(len(row) != 1 for row in node_ids):
        return TargetFormat.from_taxonomy(taxonomy), node_ids
    # scikit-learn's scorers compare predictions with `y`, so a class keeps its spelling in `y`.
    spellings = {ids[0]: cell for ids, cell in zip(node_ids, cells, strict=True)}
    classes = np.array([spellings.get(node_id, node_id) for node_id in taxonomy.ids], object)
    return TargetFormat(taxonomy, "single", classes, np.arange(len(taxonomy))), node_ids


def _to_label_list(cell: Any, index: int) -> list[Any]:
    if pd.api.types.is_list_like(cell):
        return list(cell)
    if is_missing(cell):
        raise InputError(f"y[{index}] is missing. Drop the row, or pass [] if no label applies.")
    if isinstance(cell, str):
        return [label.strip() for label in cell.replace("|", ";").split(";") if label.strip()]
    return [cell]


def _is_indicator_matrix(y: Any) -> bool:
    if sparse.issparse(y):
        return True
    values = np.array(y.tolist() if isinstance(y, pd.Series) else y, dtype=object)
    if values.ndim != 2 or values.shape[1] < 2:
        return False
    if isinstance(y, pd.DataFrame) and not np.isin(values, (0, 1)).all():
        raise InputError("A DataFrame `y` must have one column of labels, or only 0 and 1.")
    return bool(np.isin(values, (0, 1)).all())


def _parse_indicator_matrix(
    y: Any, taxonomy: Taxonomy | None
) -> tuple[TargetFormat, list[list[str]]]:
    matrix = sparse.csr_array(y.tolist() if isinstance(y, pd.Series) else y, dtype=bool)
    if isinstance(y, pd.DataFrame):
        classes = y.columns.to_numpy()
    elif taxonomy is None:
        classes = np.arange(matrix.shape[1])
    elif matrix.shape[1] == len(taxonomy):
        classes = np.array(taxonomy.ids)
    else:
        raise InputError(
            f"`y` has {matrix.shape[1]:,} columns, and the taxonomy has {len(taxonomy):,} nodes. "
            "Pass a DataFrame whose column names are node ids, or one column per `Taxonomy.ids`."
        )
    matrix.eliminate_zeros()
    target_format = _build_format("indicator", classes, taxonomy)
    column_ids = np.array(target_format.taxonomy.ids)[target_format.node_indices]
    rows = np.split(column_ids[matrix.indices], matrix.indptr[1:-1])
    return target_format, [row.tolist() for row in rows]


def _build_format(layout: Any, classes: np.ndarray, taxonomy: Taxonomy | None) -> TargetFormat:
    labels = classes.astype(str).tolist()
    taxonomy = taxonomy or Taxonomy((label, "", "") for label in labels)
    parser, node_indices = LabelParser(taxonomy), np.empty(len(labels), int)
    for column, label in enumerate(labels):
        if (node_id := parser.find_node(label)) is None:
            raise InputError(f"`y` has the column {label!r}, which is not in the taxonomy.")
        node_indices[column] = taxonomy.index[node_id]
    return TargetFormat(taxonomy, layout, classes, node_indices)
