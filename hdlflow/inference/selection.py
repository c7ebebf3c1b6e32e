"""Select each document's labels from its scores, by thresholds, precision or label count."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hdlflow.errors import InputError
from hdlflow.models.base import ScoreMatrix
from hdlflow.options import PredictionOptions
from hdlflow.taxonomy.hierarchy import Taxonomy

if TYPE_CHECKING:
    from hdlflow.inference.classifier import Classifier


@dataclass(frozen=True)
class LabelSelector:
    """Applies prediction options to a classifier's scores. By default, its tuned thresholds."""

    classifier: Classifier
    options: PredictionOptions = field(default_factory=PredictionOptions)

    def predict_scores(self, texts: Sequence[str]) -> ScoreMatrix:
        """Score non-empty cleaned texts, skipping subtrees that cannot change the selection."""
        model, rule, options = self.classifier.model, self.classifier.rule, self.options
        if (
            options.precision
            or options.threshold
            or options.top_k
            or options.min_labels
            or options.evidence
        ):
            return model.predict_scores(texts)
        scores = model.predict_scores(texts, rule.node_thresholds)
        # A row that does not reach `min_depth` falls back to its top-scoring node, which may lie
        # in a pruned subtree.
        if model.capabilities.prunes_subtrees and len(rows := rule.find_shallow_rows(scores)):
            scores[rows] = model.predict_scores([texts[row] for row in rows])
        return scores

    def select(self, scores: ScoreMatrix, probabilities: ScoreMatrix) -> list[list[int]]:
        """Return the indices of each document's most specific nodes, the most probable first.

        `probabilities` is the result of `Classifier.calibrate_scores` for `scores`.
        """
        classifier, taxonomy, options = self.classifier, self.classifier.taxonomy, self.options
        max_labels = options.top_k or options.max_labels
        if options.precision:
            calibrated = classifier.calibrator.transform(scores)
            y_pred = classifier.precision_thresholds.apply(calibrated, options.precision)
            max_labels = max_labels or classifier.rule.max_labels
        elif options.threshold:
            y_pred = taxonomy.propagate_to_ancestors(probabilities >= options.threshold)
        elif options.top_k:
            y_pred = np.zeros(scores.shape, bool)
        else:
            y_pred = classifier.rule.apply(scores)
        if options.exclude:
            y_pred = y_pred & ~self._excluded_mask
        selected = [np.flatnonzero(row).tolist() for row in taxonomy.select_most_specific(y_pred)]
        if min_labels := options.top_k or options.min_labels:
            # Nodes with score 0 are ranked by the scores of their ancestors.
            ranking_scores = probabilities + 1e-12 * (1 + scores @ taxonomy.ancestor_matrix.T)
            ranking_scores = ranking_scores * classifier.terminal_fractions * ~self._excluded_mask
            selected = [
                extend_to_min_labels(taxonomy, nodes, row_scores, min_labels)
                for nodes, row_scores in zip(selected, ranking_scores, strict=True)
            ]
        return [
            sorted(nodes, key=row_scores.__getitem__, reverse=True)[:max_labels]
            for nodes, row_scores in zip(selected, probabilities, strict=True)
        ]

    @cached_property
    def _excluded_mask(self) -> np.ndarray:
        """Marks the nodes in `exclude` and their descendants, shape (n_nodes,)."""
        taxonomy = self.classifier.taxonomy
        mask = np.zeros(len(taxonomy), bool)
        for item in self.options.exclude or ():
            # An id may itself contain a separator.
            node_ids = [item] if item in taxonomy.index else re.split("[,;|]", item)
            for node_id in filter(None, map(str.strip, node_ids)):
                if node_id not in taxonomy.index:
                    raise InputError(f"`exclude` has {node_id!r}, which is not a node id.")
                mask[taxonomy.index[node_id]] = True
        return taxonomy.ancestor_matrix @ mask


def qualify_names(taxonomy: Taxonomy) -> list[str]:
    """Return each node's name. One that is not unique follows its parent's: "Taxation: General"."""
    counts = Counter(name.casefold() for name in taxonomy.names)
    names: list[str] = []
    for name, parents in zip(taxonomy.names, taxonomy.parents, strict=True):
        is_ambiguous = parents and counts[name.casefold()] > 1
        names.append(f"{names[parents[0]]}: {name}" if is_ambiguous else name)
    return names


def compute_terminal_fractions(taxonomy: Taxonomy, y_true: np.ndarray) -> np.ndarray:
    """Return for each node the fraction of its documents that have none of its children."""
    fractions = taxonomy.select_most_specific(y_true).sum(axis=0) / y_true.sum(axis=0).clip(min=1)
    fractions[taxonomy.leaves] = 1
    return fractions.astype(np.float32)


def extend_to_min_labels(
    taxonomy: Taxonomy, node_indices: list[int], ranking_scores: np.ndarray, min_labels: int
) -> list[int]:
    """Add nodes in descending score order until there are `min_labels`.

    An added node replaces its ancestors. Nodes with score 0 are never added.
    """
    implied = {index for node in node_indices for index in taxonomy.get_ancestor_indices(node)}
    for node in map(int, np.argsort(-ranking_scores, kind="stable")):
        if len(node_indices) >= min_labels or not ranking_scores[node]:
            break
        if node not in implied:
            ancestors = set(taxonomy.get_ancestor_indices(node))
            node_indices = [*(index for index in node_indices if index not in ancestors), node]
            implied |= ancestors
    return node_indices
