"""The `compare` command."""

from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import hdlflow
from hdlflow.cli import main
from tests.support import toy

pytestmark = pytest.mark.xdist_group("compare")
TEST_DOCUMENT_COUNT = 60
GROWN_DOCUMENT_COUNT = 400


@pytest.fixture(scope="module")
def train(toy_corpus, tmp_path_factory):
    """A function that trains an SVM on `documents`, by default the toy corpus."""

    def train_model(documents=None, **options):
        if documents is not None:
            options["data"] = tmp_path_factory.mktemp("documents") / "documents.parquet"
            documents.to_parquet(options["data"])
        defaults = {"c": 1, "trials": 1, "name": "compared", "promote": False}
        return hdlflow.train_svm(**toy_corpus.options | defaults | options)

    return train_model


@pytest.fixture(scope="module")
def strong_result(train):
    return train()


@pytest.fixture(scope="module")
def weak_result(train):
    return train(toy.corrupt_labels(toy.generate_documents())[::-1])


@pytest.fixture
def taxonomy_frame():
    return pd.DataFrame(toy.ROWS, columns=["id", "parent", "name"])


def test_compare_reproduces_logged_metrics_for_every_model_source(
    weak_result, strong_result, toy_corpus, tmp_path
):
    strong_result.classifier.save(tmp_path)
    evaluation = hdlflow.evaluate(model=strong_result.model.uri, data=toy_corpus.data)
    candidates = [strong_result.model.uri, tmp_path, evaluation.run_id]
    comparison = hdlflow.compare(weak_result.run_id, *candidates)
    assert comparison.split == "test"
    assert comparison.document_count == TEST_DOCUMENT_COUNT
    assert len(comparison.pairs) == len(candidates)
    for pair in comparison.pairs:
        macro_f1 = pair.levels.query("measure == 'macro-F1'")
        for column, result in (("A", weak_result), (pair.label, strong_result)):
            expected = [result.metrics[f"test/l{level}_macro_f1"] for level in (1, 2, 3)]
            assert macro_f1[column].tolist() == pytest.approx(expected)
        assert pair.summary.startswith(f"{pair.label} is better than A")
        assert pair.frequencies["nodes"].sum() == len(pair.nodes)
    assert (comparison.costs[["size, MB", "latency, ms"]] > 0).all(axis=None)


def test_compare_uses_objective_of_baseline(train, strong_result):
    (pair,) = hdlflow.compare(train(objective="micro_f1").model, strong_result.model).pairs
    assert "mean micro-F1" in pair.summary
    expected = pair.levels.query("measure == 'micro-F1'")["difference"].mean()
    assert pair.overall.gain == pytest.approx(expected)


def test_compare_counts_subdirectories_in_size(strong_result, tmp_path):
    strong_result.classifier.save(tmp_path)
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree" / "encoder.onnx").write_bytes(bytes(5 * 10**6))
    sizes = hdlflow.compare(strong_result.model, tmp_path).costs["size, MB"]
    assert sizes[1] - sizes[0] == pytest.approx(5, abs=0.1)


def test_compare_finds_no_difference_for_same_model(strong_result):
    arguments = ["compare", strong_result.run_id, strong_result.model.uri, "--split=validation"]
    output = CliRunner().invoke(main, arguments).stdout
    assert "B is not clearly better or worse than A" in output
    assert "+0.0000 to +0.0000" in output


def test_compare_requires_data_for_different_corpora(strong_result, train, toy_corpus):
    run_ids = strong_result.run_id, train(toy.generate_documents(GROWN_DOCUMENT_COUNT)).run_id
    with pytest.raises(hdlflow.InputError, match=r"The data differ.* 60 test documents .* 80"):
        hdlflow.compare(*run_ids)
    assert hdlflow.compare(*run_ids, data=toy_corpus.data).document_count == TEST_DOCUMENT_COUNT


def test_compare_rejects_different_splits_of_same_corpus(strong_result, train, toy_corpus):
    documents = toy.generate_documents()
    documents["split"] = documents["split"].to_numpy()[::-1]
    run_ids = strong_result.run_id, train(documents).run_id
    with pytest.raises(hdlflow.InputError, match="splits differ, though the corpus is the same"):
        hdlflow.compare(*run_ids)
    with pytest.raises(hdlflow.InputError, match="held out from all the models"):
        hdlflow.compare(*run_ids, data=toy_corpus.data)


def test_compare_rejects_relabeled_test_document(strong_result, train):
    documents = toy.generate_documents()
    first_test_row = documents["split"].tolist().index("test")
    documents.at[first_test_row, "labels"] = ["pine"]
    message = r"The data differ.* share 60, 1 of them with different labels"
    with pytest.raises(hdlflow.InputError, match=message):
        hdlflow.compare(strong_result.run_id, train(documents).run_id)


def test_compare_rejects_evaluations_of_different_splits(strong_result, toy_corpus):
    run_ids = [
        hdlflow.evaluate(model=strong_result.model.uri, data=toy_corpus.data, split=split).run_id
        for split in ("validation", "test")
    ]
    with pytest.raises(hdlflow.InputError, match="A has validation; B has test"):
        hdlflow.compare(*run_ids)


def test_compare_rejects_different_taxonomy(weak_result, train, taxonomy_frame, tmp_path):
    taxonomy_frame.query("id != 'unicorn'").to_csv(tmp_path / "smaller.csv", index=False)
    with pytest.raises(hdlflow.InputError, match=r"The taxonomies differ.*'unicorn'"):
        hdlflow.compare(weak_result.run_id, train(taxonomy=tmp_path / "smaller.csv").run_id)


def test_compare_page_escapes_node_names(
    weak_result, train, taxonomy_frame, mlflow_client, tmp_path
):
    taxonomy = tmp_path / "renamed.csv"
    taxonomy_frame.assign(name="<script>x</script>").to_csv(taxonomy, index=False)
    comparison = hdlflow.compare(train(taxonomy=taxonomy).run_id, weak_result.run_id)
    html = Path(mlflow_client.download_artifacts(comparison.run_id, "comparison.html")).read_text()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "B is worse than A" in html


def test_compare_names_run_without_model(strong_result, toy_corpus, tmp_path):
    preparation = hdlflow.prepare(**toy_corpus.options, out=tmp_path)
    with pytest.raises(hdlflow.InputError, match=r"prepare toy-documents.*scored no stored model"):
        hdlflow.compare(preparation.run_id, strong_result.run_id)
