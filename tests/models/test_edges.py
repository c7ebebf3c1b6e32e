"""Targets, weights and path scores of local classifiers."""

import numpy as np
import pytest

from hdlflow.models.edges import (
    build_threshold_filter,
    compute_class_weights,
    compute_fixed_logits,
    compute_path_scores,
    count_edge_documents,
    find_partial_label_nodes,
    score_top_down,
)
from hdlflow.taxonomy.hierarchy import ROOT, Taxonomy
from tests.support import toy


def index_by_edge(taxonomy, values):
    """Map (parent id, child id) to the edge's value. The root's id is the empty string."""
    ids = dict(enumerate(taxonomy.ids)) | {ROOT: ""}
    keys = [(ids[parent], ids[child]) for parent, child in taxonomy.edges]
    return dict(zip(keys, values, strict=True))


def test_class_weights_match_equation_18():
    weights = compute_class_weights(positives=np.array([2, 5]), totals=10)
    assert weights.tolist() == [[10 / 16, 1], [10 / 4, 1]]


def test_edge_counts_treat_documents_labeled_with_parent_as_negatives():
    y_true = toy.TAXONOMY.encode([["oak"], ["tree"], ["mint"], ["owl"]])
    positives, totals = count_edge_documents(toy.TAXONOMY, y_true)
    counts = index_by_edge(toy.TAXONOMY, zip(positives, totals, strict=True))
    fixed_logits = index_by_edge(toy.TAXONOMY, compute_fixed_logits(positives, totals))
    assert counts["tree", "oak"] == (1, 2)
    assert counts["", "plant"] == (3, 4)
    assert fixed_logits["tree", "oak"] == 0
    assert fixed_logits["herb", "mint"] == np.inf
    assert fixed_logits["tree", "pine"] == -np.inf


def test_path_scores_average_paths_and_never_exceed_parent():
    dag = Taxonomy([("a", "", ""), ("b", "", ""), ("c", "a", ""), ("c", "b", "")])
    edge_scores = np.array([[0.8, 0.6, 0.5, 0.5], [0.9, 0.1, 1, 1]], np.float32)
    expected = np.array([[0.8, 0.6, 0.35], [0.9, 0.1, 0.1]])
    assert compute_path_scores(dag, edge_scores) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_score_top_down_prunes_edges_and_preserves_accepted_scores(seed):
    row_count = 50
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    edge_scores = rng.random((row_count, len(taxonomy.edges)), dtype=np.float32)
    thresholds = rng.uniform(0.05, 0.4, len(taxonomy))

    def score_children(parent, rows):
        return edge_scores[rows, taxonomy.child_edges[parent]]

    result = score_top_down(taxonomy, row_count, score_children, build_threshold_filter(thresholds))
    full_scores = compute_path_scores(taxonomy, edge_scores)
    accepted = taxonomy.cap_by_parents(full_scores >= thresholds)
    assert (taxonomy.cap_by_parents(result.scores >= thresholds) == accepted).all()
    assert (result.scores[accepted] == full_scores[accepted]).all()
    assert result.evaluation_count == np.count_nonzero(result.edge_scores)
    assert result.evaluation_count < edge_scores.size


def test_partial_label_is_excluded_from_edge_counts_of_children():
    taxonomy = Taxonomy(
        [("a", "", ""), ("a1", "a", ""), ("a2", "a", ""), ("b", "", ""), ("b1", "b", "")]
    )
    y_true = taxonomy.encode([["a1"], ["a"], ["a", "b1"], []])
    partial_nodes = find_partial_label_nodes(taxonomy, y_true)
    assert (partial_nodes == taxonomy.encode([[], ["a"], [], []])).all()
    positives, totals = count_edge_documents(taxonomy, y_true, y_true & ~partial_nodes)
    assert index_by_edge(taxonomy, zip(positives, totals, strict=True))["a", "a1"] == (1, 2)


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param([["animal"], ["plant"]], id="no document is deeper"),
        pytest.param([["bird"], ["owl"]], id="a branch ends on that level"),
    ],
)
def test_internal_label_is_not_partial(labels):
    assert not find_partial_label_nodes(toy.TAXONOMY, toy.TAXONOMY.encode(labels)).any()
