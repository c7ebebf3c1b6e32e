"""The public functions accept DataFrames for files, and loaded models for URIs."""

import pandas as pd
import pytest

import hdlflow
from hdlflow.estimators.base import TaxonomyClassifier
from tests.support import toy

pytestmark = pytest.mark.xdist_group("in_memory_inputs")
TRAINING_OPTIONS = {"c": 1, "trials": 1, "promote": False}
TAXONOMY_FRAME = pd.DataFrame(toy.ROWS, columns=["id", "parent", "name"])
DOCUMENTS = toy.generate_documents()
TRAIN_DOCUMENTS = DOCUMENTS.query("split == 'train'")
VALIDATION_DOCUMENTS = DOCUMENTS.query("split == 'validation'")
TEST_DOCUMENTS = DOCUMENTS.query("split == 'test'")
IN_MEMORY_OPTIONS = {"data": DOCUMENTS, "taxonomy": TAXONOMY_FRAME, "language": "any"}
MIN_MICRO_F1 = 0.9


class FitReachedError(Exception):
    """Stops a training command at the estimator, and carries the training data."""


@pytest.fixture(scope="module")
def file_result(toy_corpus):
    """The result of training on files, which in-memory inputs must reproduce."""
    return hdlflow.train_svm(**toy_corpus.options, **TRAINING_OPTIONS, name="from-files")


@pytest.fixture(scope="module")
def estimator():
    validation_data = VALIDATION_DOCUMENTS["text"], VALIDATION_DOCUMENTS["labels"]
    unfitted = hdlflow.SvmClassifier(taxonomy=toy.TAXONOMY, language="any", c=1, trials=1)
    return unfitted.fit(
        TRAIN_DOCUMENTS["text"], TRAIN_DOCUMENTS["labels"], validation_data=validation_data
    )


@pytest.fixture(params=["loaded", "estimator"])
def model_and_location(request, file_result, estimator, tmp_path):
    """An in-memory model, and the URI or directory of the same model."""
    if request.param == "loaded":
        return hdlflow.load(file_result.model.uri), file_result.model.uri
    estimator.classifier_.save(tmp_path / "model")
    return estimator, tmp_path / "model"


def select_test_metrics(metrics):
    return {key: value for key, value in metrics.items() if key.startswith("test/")}


@pytest.mark.parametrize("taxonomy", [TAXONOMY_FRAME, toy.TAXONOMY], ids=["frame", "object"])
def test_prepare_gives_same_dataset_as_from_files(toy_corpus, taxonomy, tmp_path):
    expected = hdlflow.prepare(**toy_corpus.options, out=tmp_path / "expected")
    actual = hdlflow.prepare(**IN_MEMORY_OPTIONS | {"taxonomy": taxonomy}, out=tmp_path / "actual")
    assert actual.dataset.digest == expected.dataset.digest
    assert "\n" not in repr(actual)


def test_prepare_does_not_reuse_cache_for_changed_frame(tmp_path):
    sizes = [len(DOCUMENTS), len(DOCUMENTS) // 2]
    results = [
        hdlflow.prepare(**IN_MEMORY_OPTIONS | {"data": DOCUMENTS[:size]}, out=tmp_path / str(size))
        for size in sizes
    ]
    assert [len(result.dataset.documents) for result in results] == sizes


def test_prepared_dataset_rejects_different_taxonomy_frame(tmp_path):
    hdlflow.prepare(**IN_MEMORY_OPTIONS, out=tmp_path)
    with pytest.raises(hdlflow.InputError, match="prepared with a different taxonomy"):
        hdlflow.train_svm(data=tmp_path, taxonomy=TAXONOMY_FRAME.query("id != 'unicorn'"))


def test_train_svm_gives_same_metrics_as_from_files(file_result, mlflow_client):
    documents = DOCUMENTS.copy()
    result = hdlflow.train_svm(**IN_MEMORY_OPTIONS | {"data": documents}, **TRAINING_OPTIONS)
    assert select_test_metrics(result.metrics) == select_test_metrics(file_result.metrics)
    assert result.model.name == "dataframe"
    params = mlflow_client.get_run(result.run_id).data.params
    assert params["data"] == "DataFrame"
    assert params["taxonomy"] == "DataFrame"
    pd.testing.assert_frame_equal(documents, DOCUMENTS)


@pytest.mark.parametrize("command", ["train_hdltex", "train_ensemble", "study"])
def test_training_command_passes_frames_to_estimator(command, toy_corpus, monkeypatch):
    def stop_training(_, training_data, *__):
        raise FitReachedError(training_data)

    monkeypatch.setattr(TaxonomyClassifier, "fit_training_data", stop_training)
    options = {"encoder": toy_corpus.encoder}
    if command == "study":
        options["vectors"] = toy_corpus.glove
    with pytest.raises(FitReachedError) as error:
        getattr(hdlflow, command)(**IN_MEMORY_OPTIONS, **options)
    (training_data,) = error.value.args
    assert training_data.taxonomy.digest == toy.TAXONOMY.digest
    assert training_data.train.texts == TRAIN_DOCUMENTS["text"].tolist()


def test_load_resolves_alias_to_version(file_result, mlflow_client):
    mlflow_client.set_registered_model_alias("from-files", "staged", file_result.model.version)
    assert hdlflow.load("models:/from-files@staged").uri == file_result.model.uri


def test_load_returns_in_memory_classifier(estimator):
    assert hdlflow.load(estimator) is estimator.classifier_
    assert hdlflow.load(estimator.classifier_) is estimator.classifier_


def test_unfitted_estimator_is_rejected():
    with pytest.raises(hdlflow.InputError, match="fitted hdlflow model, not SvmClassifier"):
        hdlflow.predict(model=hdlflow.SvmClassifier(), data=DOCUMENTS)


def test_evaluate_gives_same_metrics_as_from_files(model_and_location, toy_corpus):
    model, location = model_and_location
    result = hdlflow.evaluate(model=model, data=DOCUMENTS)
    assert result.metrics == hdlflow.evaluate(model=location, data=toy_corpus.data).metrics
    assert result.metrics["test/l1_micro_f1"] > MIN_MICRO_F1
    assert "\n" not in repr(result)


def test_evaluate_links_run_only_to_stored_model(file_result, estimator, mlflow_client):
    def get_model_tag(model):
        run_id = hdlflow.evaluate(model=model, data=DOCUMENTS).run_id
        return mlflow_client.get_run(run_id).data.tags.get("hdlflow.model")

    assert get_model_tag(file_result.classifier) == file_result.model.uri
    assert get_model_tag(estimator) is None


def test_evaluate_excludes_documents_that_estimator_was_fitted_on(estimator):
    documents = pd.concat([TRAIN_DOCUMENTS, TEST_DOCUMENTS]).assign(split="test")
    result = hdlflow.evaluate(model=estimator, data=documents)
    assert len(result.report.y_true) == len(TEST_DOCUMENTS)


def test_predict_gives_same_table_as_from_files(model_and_location, toy_corpus, tmp_path):
    model, location = model_and_location
    documents = TEST_DOCUMENTS.head().drop(columns="labels")
    documents.to_parquet(tmp_path / "new.parquet", index=False)
    actual = hdlflow.predict(model=model, data=documents, corpus=DOCUMENTS)
    expected = hdlflow.predict(
        model=location, data=tmp_path / "new.parquet", corpus=toy_corpus.data
    )
    assert actual["similar"].map(bool).all()
    assert actual.to_dict("list") == expected.to_dict("list")


def test_predict_writes_frame_to_existing_file(estimator, tmp_path):
    out = tmp_path / "predictions.csv"
    hdlflow.predict(model=estimator, data=DOCUMENTS, out=out)
    assert hdlflow.predict(model=estimator, data=TEST_DOCUMENTS, corpus=DOCUMENTS, out=out) is None
    assert pd.read_csv(out)["id"].tolist() == TEST_DOCUMENTS["id"].tolist()


def test_compare_finds_no_difference_from_stored_model(model_and_location):
    comparison = hdlflow.compare(*model_and_location, data=DOCUMENTS)
    assert comparison.document_count == len(TEST_DOCUMENTS)
    assert comparison.pairs[0].overall.gain == 0
    assert (comparison.costs["size, MB"] > 0).all()


def test_compare_uses_stored_predictions_of_in_memory_model(model_and_location):
    comparison = hdlflow.compare(*model_and_location, split="validation")
    assert comparison.document_count == len(VALIDATION_DOCUMENTS)


def test_promote_accepts_loaded_version(file_result):
    result = hdlflow.promote(hdlflow.load(file_result.model.uri))
    assert result.promoted
    assert result.model == file_result.model


def test_promote_rejects_unregistered_model(estimator):
    with pytest.raises(hdlflow.InputError, match="must be a registered version"):
        hdlflow.promote(estimator)


def test_review_writes_same_audit_as_from_files(model_and_location, tmp_path, monkeypatch):
    model, location = model_and_location
    documents = toy.corrupt_labels(DOCUMENTS)
    documents.to_parquet(tmp_path / "documents.parquet")
    hdlflow.review(model=location, data=tmp_path / "documents.parquet", audit=tmp_path / "file.csv")
    monkeypatch.chdir(tmp_path)
    hdlflow.review(model=model, data=documents, corpus=DOCUMENTS, audit="frame.csv")
    expected = pd.read_csv("file.csv")
    assert len(expected) > 0
    pd.testing.assert_frame_equal(pd.read_csv("frame.csv"), expected)
