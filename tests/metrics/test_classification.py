"""Hierarchical F1, compared with its definition."""

import numpy as np
import pytest

from hdlflow.metrics.classification import compute_hierarchical_f1
from hdlflow.metrics.report import get_labeled_levels
from tests.support import toy


def build_ancestor_sets(taxonomy, labels, nodes):
    """Return for each document the set of its labels among `nodes` and of their ancestors."""
    ancestors = [set(np.flatnonzero(row)) for row in taxonomy.ancestor_matrix.toarray()]
    return [set().union(*(ancestors[node] for node in nodes if row[node])) for row in labels]


@pytest.mark.parametrize("seed", range(20))
def test_hierarchical_f1_matches_set_definition(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    y_true, y_pred = (toy.generate_labels(rng, taxonomy, 12) for _ in range(2))
    for level in get_labeled_levels(taxonomy, y_true)[1:]:
        nodes = taxonomy.get_level_nodes(level)
        true_sets = build_ancestor_sets(taxonomy, y_true, nodes)
        predicted_sets = build_ancestor_sets(taxonomy, y_pred, nodes)
        node_f1 = []
        for node in nodes[y_true[:, nodes].any(axis=0)]:
            rows = np.flatnonzero(y_true[:, node])
            overlap = sum(len(true_sets[row] & predicted_sets[row]) for row in rows)
            total = sum(len(true_sets[row]) + len(predicted_sets[row]) for row in rows)
            node_f1.append(2 * overlap / total)

        actual = compute_hierarchical_f1(taxonomy, y_true, y_pred, level)

        assert actual == pytest.approx(np.mean(node_f1))
