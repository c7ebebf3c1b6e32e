"""Promotion to champion, after training and by the `promote` command."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mlflow.utils.file_utils import local_file_uri_to_path

import hdlflow
from hdlflow.commands.steps import promotion
from hdlflow.commands.steps.promotion import PromotionDecision, compare_with_champion
from hdlflow.inference.classifier import Classifier
from hdlflow.tracking import aliases
from tests.support import toy

pytestmark = pytest.mark.xdist_group("promotion")
GROWN_DOCUMENT_COUNT = 400


@pytest.fixture(scope="module")
def train(toy_corpus, tmp_path_factory):
    """A function that trains an SVM. Only a model with an explicit name is promoted."""

    def train_model(documents, name=None, **options):
        data = tmp_path_factory.mktemp("documents") / "documents.parquet"
        documents.to_parquet(data)
        defaults = {"data": data, "c": 1, "trials": 1, "promote": name is not None}
        return hdlflow.train_svm(
            **toy_corpus.options | defaults | options, name=name or "unpromoted"
        )

    return train_model


@pytest.fixture(scope="module")
def weak_classifier(train):
    return train(toy.corrupt_labels(toy.generate_documents())).classifier


@pytest.fixture(scope="module")
def strong_classifier(train):
    return train(toy.generate_documents()).classifier


def get_validation_texts(documents):
    return documents.query("split == 'validation'")["text"].tolist()


def test_alias_moves_on_improvement_force_and_rollback(train, mlflow_client):
    def get_champion():
        return int(mlflow_client.get_model_version_by_alias("lifecycle", "champion").version)

    clean = toy.generate_documents()
    corrupted = toy.corrupt_labels(clean)
    results = [train(documents, "lifecycle") for documents in (corrupted, clean, corrupted, clean)]
    assert [result.promotion.promoted for result in results] == [True, True, False, False]
    assert get_champion() == 2
    tags = mlflow_client.get_run(results[2].run_id).data.tags
    assert tags["promotion"] == "not promoted"
    assert "version 2, mean macro-F1 on 60 validation rows" in tags["promotion_reason"]

    with pytest.raises(hdlflow.InputError, match="hdlflow promote models:/lifecycle/3 --force"):
        hdlflow.promote("models:/lifecycle/3")
    assert hdlflow.promote("models:/lifecycle/3", force=True).reason.startswith("forced")
    assert get_champion() == 3
    assert hdlflow.promote("lifecycle", rollback=True).model.version == 2
    assert hdlflow.promote("lifecycle", rollback=True).model.version == 1
    with pytest.raises(hdlflow.InputError, match="No earlier champion"):
        hdlflow.promote("models:/lifecycle@champion", rollback=True)
    assert hdlflow.promote("models:/lifecycle/latest").promoted
    assert get_champion() == 4


def test_model_version_has_card_and_lineage(train, mlflow_client):
    result = train(toy.generate_documents(), vectors="a`](x) <b>")
    version = mlflow_client.get_model_version(result.model.name, result.model.version)
    dataset = mlflow_client.get_run(version.run_id).inputs.dataset_inputs[0].dataset
    assert version.run_id == result.run_id
    assert version.tags["data_digest"] == dataset.digest
    assert version.tags["data"] in dataset.source
    for expected in (
        f"(#/experiments/0/runs/{result.run_id})",
        dataset.digest,
        toy.TAXONOMY.digest,
        "`structure=cascade`",
        "`vectors=a ](x) <b>`",
        f"test     3     {result.metrics['test/l3_macro_f1']:.3f}",
        "2 nodes have no training document",
    ):
        assert expected in version.description


def test_promotion_rejects_model_whose_stored_predictions_differ(train, mlflow_client, monkeypatch):
    original_save = Classifier.save

    def save_with_zero_thresholds(classifier, directory):
        rule = replace(classifier.rule, thresholds=(0, 0, 0))
        original_save(replace(classifier, rule=rule), directory)

    monkeypatch.setattr(Classifier, "save", save_with_zero_thresholds)
    result = train(toy.generate_documents(), "mismatched")
    assert re.search("predictions differ for [1-9][0-9]* of 60 texts", result.promotion.reason)
    with pytest.raises(hdlflow.InputError, match="its predictions changed when it was stored"):
        hdlflow.promote("models:/mismatched/1")
    assert mlflow_client.get_registered_model("mismatched").aliases == {}


def test_force_does_not_promote_unloadable_model(train, mlflow_client):
    model = train(toy.generate_documents(), "broken", promote=False).model
    uri = mlflow_client.get_model_version_download_uri("broken", model.version)
    module = Path(local_file_uri_to_path(uri), "code/hdlflow/inference/classifier.py")
    module.write_text("import missing_package")
    with pytest.raises(hdlflow.InputError, match=r"failed in a new process.*missing_package"):
        hdlflow.promote(model.uri, force=True)
    assert mlflow_client.get_registered_model("broken").aliases == {}


def misalign_labels(documents, rows):
    return documents.assign(
        labels=documents["labels"].mask(rows, documents["labels"].shift(-1).ffill())
    )


def test_comparison_rejects_changed_labels_of_shared_rows(train, strong_classifier):
    documents = toy.generate_documents()
    documents = misalign_labels(documents, documents.index >= 0)
    candidate = train(documents).classifier
    decision = compare_with_champion(candidate, strong_classifier, get_validation_texts(documents))
    assert not decision.approved
    assert "of 60 shared validation rows have different labels" in decision.reason


def test_comparison_rejects_new_rows_on_which_champion_collapses(train, strong_classifier):
    documents = toy.generate_documents(3 * 300)
    documents = misalign_labels(documents, documents.index >= 300)
    candidate = train(documents).classifier
    decision = compare_with_champion(candidate, strong_classifier, get_validation_texts(documents))
    assert not decision.approved
    assert "the champion's micro-F1 falls from" in decision.reason


def test_comparison_uses_objective_of_champion(strong_classifier):
    candidate = replace(strong_classifier, objective="micro_f1")
    assert "mean macro-F1" in compare_with_champion(candidate, strong_classifier, None).reason
    assert "mean micro-F1" in compare_with_champion(strong_classifier, candidate, None).reason


def test_comparison_includes_new_validation_rows_if_texts_are_passed(train, weak_classifier):
    documents = toy.generate_documents(GROWN_DOCUMENT_COUNT)
    candidate = train(documents).classifier
    with_texts = compare_with_champion(candidate, weak_classifier, get_validation_texts(documents))
    without_texts = compare_with_champion(candidate, weak_classifier, None)
    assert with_texts.approved
    assert "on 80 validation rows" in with_texts.reason
    assert without_texts.approved
    assert "on 60 validation rows" in without_texts.reason


@pytest.mark.parametrize("split", ["train", "test"])
def test_comparison_excludes_training_and_test_rows_of_champion(train, weak_classifier, split):
    documents = toy.generate_documents()
    moved_rows = documents.index[documents["split"] == split][:50]
    documents["split"] = documents["split"].replace({"validation": "train"})
    documents.loc[moved_rows, "split"] = "validation"
    candidate = train(documents).classifier
    decision = compare_with_champion(candidate, weak_classifier, get_validation_texts(documents))
    assert not decision.approved
    assert decision.reason == (
        "0 of 50 validation rows are held out from both models, and 30 with at least one label "
        "among them are required"
    )


def test_comparison_uses_stored_predictions_of_refitted_champion(
    strong_classifier, weak_classifier, monkeypatch
):
    provenance = weak_classifier.provenance
    hashes = np.concatenate([provenance.fitted_hashes, provenance.split_hashes["validation"]])
    refitted = replace(strong_classifier, provenance=replace(provenance, fitted_hashes=hashes))
    original_evaluate, scored_texts = Classifier.evaluate, []

    def record_texts(classifier, examples):
        scored_texts.extend(examples.texts)
        return original_evaluate(classifier, examples)

    monkeypatch.setattr(Classifier, "evaluate", record_texts)
    texts = get_validation_texts(toy.generate_documents())
    expected = compare_with_champion(strong_classifier, weak_classifier, None)
    assert compare_with_champion(strong_classifier, refitted, texts) == expected
    assert scored_texts == []


def test_comparison_rejects_unrelated_data(train, weak_classifier):
    documents = toy.generate_documents()
    documents["text"] += " again"
    decision = compare_with_champion(train(documents).classifier, weak_classifier, None)
    assert decision == PromotionDecision(False, "its data lacks 100% of the champion's documents")


def test_comparison_rejects_different_taxonomy(train, weak_classifier, toy_corpus, tmp_path):
    taxonomy = tmp_path / "tree.csv"
    taxonomy.write_text(toy_corpus.taxonomy.read_text() + "axe,tool,Axe\n")
    candidate = train(toy.generate_documents(), taxonomy=taxonomy).classifier
    decision = compare_with_champion(candidate, weak_classifier, None)
    assert decision == PromotionDecision(False, "the models have different taxonomies")


def test_promotion_repeats_comparison_if_alias_moves(train, mlflow_client, monkeypatch):
    documents = toy.generate_documents()
    better_model = train(documents, "raced", promote=False).model

    def promote_concurrently(*_):
        mlflow_client.set_registered_model_alias("raced", "champion", better_model.version)

    monkeypatch.setattr(promotion, "_verify_stored_model", promote_concurrently)
    result = train(toy.corrupt_labels(documents), "raced")
    assert "compared with version 1" in result.promotion.reason
    assert int(mlflow_client.get_registered_model("raced").aliases["champion"]) == 1


@pytest.mark.usefixtures("strong_classifier")
def test_replace_champion_succeeds_for_one_concurrent_caller(mlflow_client, monkeypatch):
    caller_count = 4
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    monkeypatch.setattr(aliases, "LOCK_TIMEOUT_SECONDS", 2)
    stale_lock = {"hdlflow.moving.killed": "left by a killed process"}
    mlflow_client.create_registered_model("contested", stale_lock)
    versions = [
        int(mlflow_client.create_model_version("contested", "nowhere").version)
        for _ in range(caller_count)
    ]
    with ThreadPoolExecutor(caller_count) as pool:
        succeeded = list(pool.map(partial(aliases.replace_champion, "contested", None), versions))
    assert sum(succeeded) == 1
    assert aliases.get_champion_version("contested") == versions[succeeded.index(True)]
    assert mlflow_client.get_registered_model("contested").tags == {}
