"""The audit of a source's labels."""

import pandas as pd
import pytest

import hdlflow

pytestmark = pytest.mark.xdist_group("review")
TOP_FINDING_COUNT = 6


@pytest.fixture
def corrupted_documents(sample_documents):
    """Sample documents of which the first lacks G21 and the second wrongly has F31."""
    documents = sample_documents[:40].copy()
    documents.at[0, "labels"] = ["E52"]
    documents.at[1, "labels"] = [*documents["labels"][1], "F31"]
    return documents


@pytest.fixture
def data_path(corrupted_documents, tmp_path):
    corrupted_documents.to_parquet(tmp_path / "documents.parquet")
    return tmp_path / "documents.parquet"


def test_audit_ranks_injected_errors_first(jel_model_directory, data_path, tmp_path):
    hdlflow.review(model=jel_model_directory, data=data_path, audit=tmp_path / "audit.csv")
    table = pd.read_csv(tmp_path / "audit.csv")
    findings = table[["id", "finding", "label"]][:TOP_FINDING_COUNT].to_numpy().tolist()
    assert ["sample-001", "missing", "G21"] in findings
    assert ["sample-002", "wrong", "F31"] in findings
    assert ",".join(table.columns) == "id,title,finding,label,name,confidence,given,verdict"


def test_audit_refuses_to_overwrite_input(jel_model_directory, data_path):
    with pytest.raises(hdlflow.InputError, match="would overwrite the input"):
        hdlflow.review(model=jel_model_directory, data=data_path, audit=data_path)


def test_audit_of_dataframe_and_loaded_model_matches_audit_of_files(
    jel_model_directory, corrupted_documents, data_path, tmp_path
):
    classifier, audit_path = hdlflow.load(jel_model_directory), tmp_path / "audit.csv"
    expected = hdlflow.review(model=jel_model_directory, data=data_path, audit=audit_path)
    actual = hdlflow.review(model=classifier, data=corrupted_documents, audit=audit_path)
    pd.testing.assert_frame_equal(actual.audit, expected.audit)
    assert "\n" not in repr(actual)
