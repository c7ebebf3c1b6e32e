"""Tests of `Taxonomy`."""

from itertools import count

import numpy as np
import pytest

from hdlflow.errors import InputError
from hdlflow.taxonomy.hierarchy import MAX_DEPTH, Taxonomy
from tests.support import toy

# c is a child of a, and also of a's child b.
DAG = Taxonomy([("c", "a", ""), ("c", "b", ""), ("b", "a", ""), ("a", "", ""), ("d", "c", "")])


def get_ids(mask):
    return {toy.TAXONOMY.ids[node] for node in np.flatnonzero(mask)}


def test_levels_are_shortest_distance_from_root():
    assert dict(zip(DAG.ids, DAG.levels, strict=True)) == {"a": 1, "b": 2, "c": 2, "d": 3}


def test_repr_is_one_line():
    assert repr(DAG) == "Taxonomy(nodes=4, depth=3)"


def test_encode_adds_all_ancestors():
    (mask,) = toy.TAXONOMY.encode([["flyingfish"]])
    assert get_ids(mask) == {"flyingfish", "bird", "fish", "animal"}


def test_encode_supports_max_depth():
    chain = Taxonomy((f"n{n}", f"n{n - 1}" if n else "", "") for n in range(MAX_DEPTH))
    assert chain.encode([[f"n{MAX_DEPTH - 1}"]]).all()


def test_get_ancestor_ids_excludes_node():
    assert DAG.get_ancestor_ids("d") == ["a", "b", "c"]


def test_select_most_specific_keeps_inner_node_without_selected_child():
    (mask,) = toy.TAXONOMY.select_most_specific(toy.TAXONOMY.encode([["tree", "owl", "animal"]]))
    assert get_ids(mask) == {"tree", "owl"}


def test_digest_ignores_row_order():
    assert Taxonomy(reversed(toy.ROWS)).digest == toy.TAXONOMY.digest
    assert Taxonomy(toy.TAXONOMY.to_rows()).digest == toy.TAXONOMY.digest


@pytest.mark.parametrize("seed", range(20))
def test_cap_by_parents_keeps_nodes_with_all_ancestors(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    mask = rng.random((30, len(taxonomy))) < 0.8
    ancestor_masks = taxonomy.ancestor_matrix.toarray()
    expected = [[row[ancestors].all() for ancestors in ancestor_masks] for row in mask]
    assert taxonomy.cap_by_parents(mask.copy()).tolist() == expected


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "b", ""), ("b", "a", "")], "cycle: . > . > ."),
        ([("a", "a", "")], "cycle: a > a"),
        ([("a", "", ""), ("b", "x", "")], "'b' has the parent 'x'"),
        ([("a", "", "One"), ("a", "", "Two")], "two names"),
        ([], "no nodes"),
    ],
)
def test_taxonomy_reports_invalid_rows(rows, message):
    with pytest.raises(InputError, match=message):
        Taxonomy(rows)


def test_taxonomy_stops_reading_rows_at_node_limit():
    with pytest.raises(InputError, match="limit of 200,000 nodes"):
        Taxonomy((str(number), "", "") for number in count())
