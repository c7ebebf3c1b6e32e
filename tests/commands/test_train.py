import re

import pandas as pd
import pytest

import hdlflow
from hdlflow.models.svm.trainer import SvmTrainer
from tests.support import toy

pytestmark = pytest.mark.xdist_group("training")
WITH_PLOTS = True
THRESHOLD_TRIALS = 20
C_TRIALS = 5
THRESHOLD_CHILD_RUNS = 5


@pytest.fixture(scope="module")
def trained(toy_corpus):
    return hdlflow.train_svm(
        **toy_corpus.options, structure="hierarchical", trials=THRESHOLD_TRIALS
    )


def test_run_logs_params_metrics_and_artifacts(trained, mlflow_client):
    run = mlflow_client.get_run(trained.run_id)
    assert run.info.run_name == "svm hierarchical tfidf weighted on toy-documents"
    assert {"best_c", "l1_threshold", "l3_threshold"} <= run.data.params.keys()
    assert run.data.metrics.keys() >= {
        f"{split}/l{level}_{name}_f1"
        for split in ("validation", "test", "paper/test")
        for level in (1, 2, 3)
        for name in ("macro", "micro", "hier")
    }
    assert len(mlflow_client.get_metric_history(trained.run_id, "test/l3_macro_f1")) == 1
    assert run.data.tags["test_macro_f1"].endswith(f" / {trained.metrics['test/l3_macro_f1']:.3f}")
    assert 0.3 < run.data.metrics["test/evaluations_saved"] < 1
    paths = {
        file.path
        for directory in (None, "test")
        for file in mlflow_client.list_artifacts(trained.run_id, directory)
    }
    assert paths >= {f"test/{name}.csv" for name in ("nodes", "confusions", "f1_by_frequency")}
    plot_names = ("f1_against_support", "threshold_curves", "reliability")
    assert paths >= {f"test_{name}.png" for name in plot_names}


def test_run_logs_best_trials_as_child_runs_and_all_in_table(trained, mlflow_client):
    children = mlflow_client.search_runs(["0"], f"tags.mlflow.parentRunId = '{trained.run_id}'")
    table = pd.read_csv(mlflow_client.download_artifacts(trained.run_id, "search/trials.csv"))
    assert len(children) == C_TRIALS + THRESHOLD_CHILD_RUNS
    assert len(table) == C_TRIALS + THRESHOLD_TRIALS


def test_threshold_trials_do_not_refit(toy_corpus, monkeypatch):
    fit_edges, calls = SvmTrainer.fit_edges, []
    monkeypatch.setattr(SvmTrainer, "fit_edges", lambda *args: calls.append(1) or fit_edges(*args))
    hdlflow.train_svm(**toy_corpus.options, c=1, trials=15, name="once", promote=False)
    assert len(calls) == 1


def test_selected_params_do_not_depend_on_test_labels(trained, toy_corpus, tmp_path):
    rows = toy.generate_documents()
    rows["labels"] = rows["labels"].where(rows["split"] != "test", pd.Series([["saw"]] * len(rows)))
    rows.to_parquet(tmp_path / "changed.parquet")
    options = toy_corpus.options | {"data": tmp_path / "changed.parquet", "promote": False}
    other = hdlflow.train_svm(**options, structure="hierarchical", trials=THRESHOLD_TRIALS)
    assert other.params == trained.params
    assert other.metrics["test/l1_micro_f1"] < 0.5


def test_predictions_may_be_empty_if_training_labels_are(toy_corpus, tmp_path):
    rows = toy.generate_documents()
    rows["labels"] = rows["labels"].map(lambda labels: sorted({*labels} - {"saw", "hammer"}))
    rows.to_parquet(tmp_path / "partial.parquet")
    options = {"data": tmp_path / "partial.parquet", "trials": 2, "promote": False}
    classifier = hdlflow.train_svm(**toy_corpus.options | options).classifier
    predictions = classifier.predict(rows[rows["labels"].map(len) == 0])
    assert predictions["labels"].map(len).mean() < 0.1


def test_evaluate_excludes_fitted_rows(trained, tmp_path):
    toy.generate_documents().assign(split="test").to_parquet(tmp_path / "all.parquet")
    evaluation = hdlflow.evaluate(model=trained.model.uri, data=tmp_path / "all.parquet")
    assert evaluation.metrics["test/documents"] == 120


def test_evaluate_finds_champion_and_recovers_split(toy_corpus, tmp_path):
    data = tmp_path / "unsplit.parquet"
    toy.generate_documents().drop(columns="split").to_parquet(data)
    options = toy_corpus.options | {"data": data, "trials": 2, "seed": 5}
    training_metrics = hdlflow.train_svm(**options).metrics
    metrics = hdlflow.evaluate(data=data).metrics
    assert metrics.items() <= training_metrics.items()
    assert metrics["test/documents"] == 60


def test_predict_writes_one_row_per_input_row_and_never_overwrites_input(trained, tmp_path):
    data, out = tmp_path / "new.csv", tmp_path / "out.csv"
    data.write_text("id,text\n007,animal bird owl owllike\nb,\n")
    hdlflow.predict(model="models:/toy-documents@champion", data=data, out=out)
    predictions = pd.read_csv(out, dtype=str, keep_default_na=False)
    assert predictions[["id", "labels"]].to_numpy().tolist() == [["007", "owl"], ["b", ""]]
    with pytest.raises(hdlflow.InputError, match="overwrite the input"):
        hdlflow.predict(model=trained.model.uri, data=data, out=data)


def test_predict_matches_frame_columns_like_file_columns(trained):
    frame = pd.DataFrame({"ID": [7], "Title": "the study", "Summary": "tool saw sawlike"}, ["x"])
    assert trained.classifier.predict(frame).iloc[0, :2].tolist() == ["7", ["saw"]]
    with pytest.raises(hdlflow.InputError, match="int"):
        trained.classifier.predict(5)


def test_load_names_missing_or_damaged_model(trained, tmp_path):
    with pytest.raises(hdlflow.InputError, match="nobody"):
        hdlflow.load("models:/nobody@champion")
    trained.classifier.save(tmp_path)
    (tmp_path / "weights.npz").write_text("truncated")
    with pytest.raises(hdlflow.InputError, match="cannot be loaded"):
        hdlflow.load(tmp_path)


def test_few_validation_rows_are_replaced_by_cross_validation(toy_corpus, tmp_path):
    toy.generate_documents(20).to_parquet(tmp_path / "few.parquet")
    options = {"data": tmp_path / "few.parquet", "name": "few", "trials": 2}
    result = hdlflow.train_svm(**toy_corpus.options | options)
    assert result.metrics["validation/documents"] == 16
    assert result.promotion.promoted
    assert "validation: 16 cross-validated rows" in str(result)
    lower_bound = re.search(r"test: 4 rows, mean macro-F1 \S+ \(95% interval (\S+)", str(result))[1]
    assert float(lower_bound) < 0.5


def test_train_rejects_too_few_documents(toy_corpus, tmp_path):
    toy.generate_documents()[:4].to_parquet(tmp_path / "few.parquet")
    with pytest.raises(hdlflow.InputError, match="at least 4 training documents"):
        hdlflow.train_svm(**toy_corpus.options | {"data": tmp_path / "few.parquet"})
