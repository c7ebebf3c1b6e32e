"""Document keys, which tie decisions to documents."""

import pandas as pd
import pytest

import hdlflow
from hdlflow.annotation.documents import ReviewCorpus
from hdlflow.annotation.store import ACCEPTED, DecisionStore
from hdlflow.corpus.sources import resolve_source
from hdlflow.taxonomy.jel import load_jel_taxonomy

pytestmark = pytest.mark.xdist_group("review")


def accept_label(data, store_path, label):
    """Accept `label` for every document of `data`."""
    store = DecisionStore(store_path)
    for document in ReviewCorpus.read(resolve_source(data), None, load_jel_taxonomy()).documents:
        store.record_decisions(document.key, document.id, {label: ACCEPTED})


def test_decisions_apply_to_moved_document_but_not_to_reused_id(jel_model_directory, tmp_path):
    data_path = tmp_path / "a.csv"
    data_path.write_text("id,title\n1,Banks\n2,Wages\n")
    accept_label(str(data_path), tmp_path / "a.csv.review.sqlite", "E52")
    data_path.write_text("id,title\n2,Schools\n1,Banks\n")
    result = hdlflow.review(model=jel_model_directory, data=data_path, export=True)
    assert result.exported.path.read_text().splitlines()[1:] == ["2,Schools,,", "1,Banks,E52,E52"]


def test_dataframe_review_uses_working_directory(jel_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents = pd.DataFrame({"id": ["1"], "title": ["Banks"]})
    accept_label(documents, tmp_path / "dataframe.review.sqlite", "E52")
    export_path = hdlflow.review(
        model=jel_model_directory, data=documents, export=True
    ).exported.path
    assert export_path == tmp_path / "dataframe-reviewed.parquet"
    assert list(pd.read_parquet(export_path).at[0, "labels"]) == ["E52"]
