import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.labels import LabelParser
from hdlflow.errors import InputError
from hdlflow.taxonomy import jel, paths
from hdlflow.taxonomy.hierarchy import Taxonomy

JEL = jel.load_jel_taxonomy()
JEL_PARSER = LabelParser(JEL)


@pytest.mark.parametrize(
    "cell",
    [
        ["G21", "E52"],
        "E52 | G21",
        "['E52', 'G21']",
        "['E52, G21']",
        "E52\xa0and\xa0G21.",
        "E52/G21",
        "E52G21",
        "JEL codes: E 52 & g.21",
        "Monetary Policy (E520); Banks; Depository Institutions; Mortgages (G210)",
        "E52 - Monetary Policy | G21 - Banks, Mortgages",
        "monetary policy; G21",
    ],
)
def test_parse_accepts_jel_code_variants(cell):
    parsed = JEL_PARSER.parse(cell)
    assert parsed.node_ids == ["E52", "G21"]
    assert parsed.unknown_labels == []


@pytest.mark.parametrize(
    ("cell", "node_ids", "unknown_labels"),
    [
        ([], [], []),
        ("[]", [], []),
        (None, None, []),
        ("N/A", None, []),
        ("H, H1 d", ["D", "H", "H1"], []),
        ("H D.", ["D", "H"], []),
        ("D03 X99 Y10 A00", ["A", "D0"], ["X99", "Y10"]),
        ("D22, 016", ["D22", "O16"], []),
        (["D22", "016"], ["D22", "O16"], []),
        ("016", None, ["016"]),
        ("110; 023; E52", ["E52"], ["110", "023"]),
        ("E521, E52", ["E52"], ["E521"]),
        ("O31, R&D, a 20 percent rise", ["O31"], ["R&D", "a 20 percent rise"]),
        ("monetary policy; General", ["E52"], ["General"]),
    ],
)
def test_parse_separates_known_and_unknown_labels(cell, node_ids, unknown_labels):
    parsed = JEL_PARSER.parse(cell)
    assert parsed.node_ids == node_ids
    assert parsed.unknown_labels == unknown_labels


@st.composite
def generate_jel_fields(draw):
    codes = draw(st.lists(st.sampled_from(JEL.ids), min_size=1, max_size=6))
    field = ""
    for code in codes:
        infix = draw(st.sampled_from(["", " ", "."])) if code[1:] else ""
        zero = draw(st.sampled_from(["", "0"])) if code[2:] else ""
        separator = draw(st.sampled_from([",", ", ", " ;", " ", "\xa0", " and ", "\n"]))
        letter = draw(st.sampled_from([code[0], code[0].lower()]))
        field += f"{separator if field else ''}{letter}{infix}{code[1:]}{zero}"
    return field + draw(st.sampled_from(["", ".", ";"])), sorted(set(codes))


@given(generate_jel_fields())
def test_parse_round_trips_codes_in_mixed_notations(case):
    field, codes = case
    parsed = JEL_PARSER.parse(field)
    assert parsed.node_ids == codes
    assert parsed.unknown_labels == []


@given(st.text("AEOYaen0125 .,;/&-['\xa0\n") | st.text())
def test_parse_returns_valid_ids_and_is_idempotent(field):
    node_ids = JEL_PARSER.parse(field).node_ids
    assert JEL_PARSER.parse(node_ids).node_ids == node_ids
    assert set(node_ids or ()) <= set(JEL.ids)


@pytest.mark.parametrize(
    ("keywords", "codes"),
    [
        (["Housing Supply and Markets R31", "Vitamin B12", "money"], ["R31"]),
        (["inflation, E31, JEL E52"], ["E31", "E52"]),
        (["Model Construction and Estimation (C510)"], ["C510"]),
        (["G20", "summits"], []),
    ],
)
def test_find_keyword_codes_ignores_code_like_words(keywords, codes):
    assert jel.find_keyword_codes(keywords, JEL) == codes


@pytest.mark.parametrize(
    ("cell", "node_ids", "unknown_labels"),
    [
        ("Law, Order; 007", ["007", "Law, Order"], []),
        ("007, law, order, NA", ["007", "Law, Order", "NA"], []),
        ("NA", ["NA"], []),
        (7.0, ["007"], []),
        (8.0, None, ["8"]),
        ("cs.AI cs.XX", ["cs.AI"], ["cs.XX"]),
        ("Maritime Law", None, ["Maritime Law"]),
        ("Law > Spies", ["007"], []),
        ("http://example.org/terms#007", ["007"], []),
    ],
)
def test_parse_matches_ids_names_paths_and_uris_of_custom_taxonomy(cell, node_ids, unknown_labels):
    top_level_rows = [(node, "", "") for node in ("Law, Order", "Law", "NA", "cs.AI")]
    parsed = LabelParser(Taxonomy([*top_level_rows, ("007", "Law", "Spies")])).parse(cell)
    assert parsed.node_ids == node_ids
    assert parsed.unknown_labels == unknown_labels


@pytest.mark.parametrize(
    "cells",
    [
        ["Science/Physics/Optics; Arts/Film, TV", "Science/Physics"],
        [["/Science/Physics/Optics/", "Arts / Film, TV"], ["Science/Physics"]],
        ["['Science > Physics > Optics', 'Arts > Film, TV']", "Science > physics"],
        ["Arts/Film, TV, Science/Physics/Optics", "Science/Physics"],
    ],
)
def test_parse_resolves_paths_in_taxonomy_built_from_them(cells):
    assert paths.is_mostly_paths(cells)
    taxonomy = paths.build_path_taxonomy(cells)
    assert taxonomy.names == ["Arts", "Science", "Film, TV", "Physics", "Optics"]
    assert [LabelParser(taxonomy).parse(cell).node_ids for cell in cells] == [
        ["Arts/Film, TV", "Science/Physics/Optics"],
        ["Science/Physics"],
    ]


def test_is_mostly_paths_rejects_slash_separated_codes():
    assert not paths.is_mostly_paths(["E52/G21", "N/A", "E52 / G21"])


def test_build_path_taxonomy_rejects_ambiguous_comma():
    with pytest.raises(InputError, match="may be one path or several"):
        paths.build_path_taxonomy(["Arts/Film, TV/Drama"])
