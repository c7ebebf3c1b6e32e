"""Tests of `load_taxonomy`."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from rdflib import Graph

from hdlflow.errors import InputError
from hdlflow.taxonomy.hierarchy import MAX_DEPTH
from hdlflow.taxonomy.jel import is_jel
from hdlflow.taxonomy.readers import load_taxonomy
from tests.support import toy

JEL_NODES_BY_LEVEL = [0, 19, 129, 840]
ROWS = [("a", "", "Arts"), ("b", "", "Biology"), ("c", "a", "Craft"), ("c", "b", "Craft")]
TURTLE = """
@prefix skos: <http://www.w3.org/2004/02/skos/core#> . @prefix : <http://example.org/t/> .
:1 a skos:Concept; skos:notation "a"; skos:prefLabel "Kunst"@de, "a - Arts"@en-GB .
:1 skos:narrower :c .
:b a skos:Concept; skos:prefLabel "Biology"; skos:broader <http://example.org/other> .
:c skos:prefLabel "Craft"@en; skos:broader :b .
"""


def load_text(path, content, language="en"):
    path.write_text(content)
    return load_taxonomy(path, language)


def test_load_taxonomy_provides_jel_without_y_and_a3():
    jel = load_taxonomy("JEL")
    assert np.bincount(jel.levels).tolist() == JEL_NODES_BY_LEVEL
    assert jel.names[jel.index["E52"]] == "Monetary Policy"
    assert not [code for code in jel.ids if code.startswith(("Y", "A3"))]


def test_is_jel_distinguishes_taxonomies():
    assert is_jel(load_taxonomy("jel"))
    assert not is_jel(toy.TAXONOMY)


def test_load_taxonomy_keeps_ids_as_text(tmp_path):
    taxonomy = load_text(tmp_path / "t.csv", "ID;Parent;Name\n007;;Agents\nNA;007;\n")
    assert taxonomy.to_rows() == [("007", "", "Agents"), ("NA", "007", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,name,up\na,A,\nb,B,a\n", "no parent column"),
        ("id,parent,name\na,,A\nb,,B\nc,a,C\nC.,b,C\n", "'c' and 'C.' appear to be the same node"),
        ("parent,child\nBio,cells\nlife,bio\n", "appear to be the same node"),
        ("1 2\n2 x\n", "line 2, should be a parent and a child"),
        ("".join(f"{n} {n + 1}\n" for n in range(MAX_DEPTH + 1)), "maximum depth of 100 levels"),
        ("id,parent\n,a\n", "row 2, has no id"),
        ("id,parent\nb,\na,x\n", r"t\.csv: Node 'a' has the parent 'x'"),
    ],
)
def test_load_taxonomy_reports_invalid_file(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path / "t.csv", content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.ttl", TURTLE),
        ("t.rdf", Graph().parse(data=TURTLE).serialize(format="pretty-xml")),
        ("t.csv", "code,label,parent\na,Arts,NULL\nb,Biology,NULL\nc,Craft,a\nc,,b\n"),
        ("t.csv", "id,name,parent 1,parent 2\na,Arts\nb,Biology\nc,Craft,a,b\n"),
        ("t.json", json.dumps([{"id": i, "parents": [p], "name": n} for i, p, n in ROWS])),
    ],
    ids=["turtle", "rdf-xml", "csv-edges", "csv-numbered-parents", "json"],
)
def test_load_taxonomy_reads_equivalent_formats(tmp_path, name, content):
    assert load_text(tmp_path / name, content).to_rows() == ROWS


@pytest.mark.parametrize("content", ["parent,child\n1,3\n2,3\n", "1 3\n2 3\n", "0 1 3\n0 2 3\n"])
def test_load_taxonomy_infers_top_nodes_of_edge_list(tmp_path, content):
    edges = [row[:2] for row in load_text(tmp_path / "hierarchy.txt", content).to_rows()]
    assert edges == [("1", ""), ("2", ""), ("3", "1"), ("3", "2")]


def test_load_taxonomy_accepts_taxonomy_and_its_frame():
    assert load_taxonomy(toy.TAXONOMY) is toy.TAXONOMY
    assert load_taxonomy(toy.TAXONOMY.to_frame()).digest == toy.TAXONOMY.digest


def test_load_taxonomy_reads_numeric_frame_with_missing_parent():
    frame = pd.DataFrame({"ID": [1, 2], "Parent": [None, 1]})
    assert load_taxonomy(frame).to_rows() == [("1", "", "1"), ("2", "1", "2")]


def test_load_taxonomy_selects_skos_names_by_language(tmp_path):
    assert load_text(tmp_path / "t.ttl", TURTLE, "de").names == ["Kunst", "Biology", "Craft"]


def test_load_taxonomy_reports_truncated_skos(tmp_path):
    with pytest.raises(InputError, match="not valid RDF/XML or Turtle"):
        load_text(tmp_path / "t.ttl", TURTLE[:-20])


def test_load_taxonomy_leaves_rdflib_log_level_unchanged(tmp_path):
    load_text(tmp_path / "t.ttl", TURTLE)
    assert logging.getLogger("rdflib").level == logging.NOTSET
