import pytest

import hdlflow
from hdlflow.estimators.svm import SvmClassifier
from hdlflow.models.hdltex.node_trainer import NodeTrainer
from tests.support import toy

# Large groups start first. Alone, this long test would start last and leave a core idle.
pytestmark = pytest.mark.xdist_group("training")
# The root, animal and bird have children to separate.
PARENT_COUNT = 3
# Each parent is trained once per network type and weighting.
NODE_FIT_COUNT = PARENT_COUNT * 2 * 2
# Two features, two weightings and two structures.
SVM_FIT_COUNT = 8
ARCHITECTURE_COUNT = 8
# Enough for 30 validation rows, below which every model would be cross-validated.
DOCUMENT_COUNT = 450


def test_study_resumes_and_writes_tables(toy_corpus, tmp_path, monkeypatch, empty_cache, request):
    monkeypatch.chdir(tmp_path)
    rows = toy.generate_documents(DOCUMENT_COUNT)
    rows[rows["labels"].str.join(";").isin(["owl", "duck", "trout", "saw"])].to_parquet(
        "few.parquet"
    )
    options = toy_corpus.options | {"data": "few.parquet", "features": "glove-avg,bert-max"}
    options |= {"vectors": toy_corpus.glove, "encoder": toy_corpus.encoder, "trials": 1}
    fit_node, fit_svm = NodeTrainer.fit, SvmClassifier._fit_model
    node_fits, svm_fits = [], []

    def interrupt_third_fit(*args):
        svm_fits.append(1)
        if len(svm_fits) == 3:
            raise KeyboardInterrupt
        return fit_svm(*args)

    monkeypatch.setattr(NodeTrainer, "fit", lambda *args: node_fits.append(1) or fit_node(*args))
    monkeypatch.setattr(SvmClassifier, "_fit_model", interrupt_third_fit)
    with pytest.raises(KeyboardInterrupt):
        hdlflow.study(**options)
    assert len(node_fits) == NODE_FIT_COUNT
    study = hdlflow.study(**options)
    assert len(node_fits) == NODE_FIT_COUNT + PARENT_COUNT
    assert len(svm_fits) == SVM_FIT_COUNT + 1

    time_table, svm_table, tree_table, _, _, convergence_table = study.tables.values()
    assert time_table["level"].tolist() == [1, 2, 3]
    assert svm_table["features"].tolist() == ["glove-avg"] * 3 + ["bert-max"] * 3
    assert svm_table["flat F1"].min() > 0.7
    assert tree_table["networks"].nunique() == ARCHITECTURE_COUNT
    assert convergence_table["F1"].min() > 0.7
    assert all(f"## Table {number}" in study.file.read_text() for number in range(4, 9))

    client = request.getfixturevalue("mlflow_client")
    version = client.get_model_version(f"{tmp_path.name}-few-study", "1")
    runs = client.search_runs(["0"], f"tags.mlflow.parentRunId = '{version.run_id}'")
    objectives = {run.data.params["networks"]: run.data.metrics["objective"] for run in runs}
    network_types = hdlflow.load(f"models:/{version.name}/1").model.network_types
    assert len(objectives) == ARCHITECTURE_COUNT
    assert objectives[",".join(network_types)] == max(objectives.values())
