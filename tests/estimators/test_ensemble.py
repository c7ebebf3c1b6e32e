"""Guarantees of the ensemble in addition to the contract of every model family."""

from types import SimpleNamespace

import numpy as np
import pytest

import hdlflow
from hdlflow.corpus.hashing import hash_texts
from hdlflow.models.ensemble.model import StackingFeatureExtractor
from hdlflow.models.ensemble.trainer import EnsembleTrainer
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS
from tests.support import toy

pytestmark = pytest.mark.xdist_group("test_ensemble")
DOCUMENTS = toy.generate_documents()
# Some training documents are labeled only with their top-level node.
IS_PARTIAL = (
    (DOCUMENTS["split"] == "train")
    & (DOCUMENTS.index % 4 == 0)
    & (DOCUMENTS["labels"].str[0] == "owl")
)
DOCUMENTS.loc[IS_PARTIAL, "labels"] = DOCUMENTS.loc[IS_PARTIAL, "labels"].map(lambda _: ["animal"])


@pytest.fixture(scope="module")
def calls():
    """The (texts, SVM base model) of each fit, and of each scoring call made for training.

    The SVM identifies a set of base models, because `with_cache` does not copy it.
    """
    return SimpleNamespace(fits=[], scorings=[])


@pytest.fixture(scope="module")
def data_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("partial") / "documents.parquet"
    DOCUMENTS.to_parquet(path)
    return path


@pytest.fixture(scope="module")
def result(toy_corpus, data_path, calls, fast_ensemble):
    fit_base_models = EnsembleTrainer.fit_base_models
    iter_features = StackingFeatureExtractor.iter_features

    def record_fit(self, examples, checkpoint_key):
        base_models = fit_base_models(self, examples, checkpoint_key)
        calls.fits.append((set(examples.texts), base_models.svm))
        return base_models

    def record_scoring(self, texts):
        # Stacking, tuning and evaluation use the cache; smoke tests of the final model do not.
        if self.base_models.with_cache(True) is self.base_models:
            calls.scorings.append((set(texts), self.base_models.svm))
        return iter_features(self, texts)

    options = {"data": data_path, "encoder": toy_corpus.encoder, "trials": 3, "promote": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EnsembleTrainer, "fit_base_models", record_fit)
        patch.setattr(StackingFeatureExtractor, "iter_features", record_scoring)
        return hdlflow.train_ensemble(**toy_corpus.options | options)


@pytest.mark.usefixtures("result")
def test_base_models_never_score_their_training_documents(calls):
    min_scoring_count = 4  # Two folds, the validation split and the test split.
    assert len(calls.scorings) >= min_scoring_count
    for scored_texts, svm in calls.scorings:
        (fitted_texts,) = (texts for texts, fitted_svm in calls.fits if fitted_svm is svm)
        assert scored_texts.isdisjoint(fitted_texts)


def test_refit_includes_validation_split_and_records_it(result, calls, data_path):
    fitted_texts, svm = calls.fits[-1]
    assert svm is result.classifier.model.base_models.svm
    assert fitted_texts == set(DOCUMENTS["text"][DOCUMENTS["split"] != "test"])
    assert set(result.classifier.provenance.fitted_hashes) == set(hash_texts(list(fitted_texts)))
    with pytest.raises(
        hdlflow.InputError, match="no labeled validation documents that are held out"
    ):
        hdlflow.evaluate(model=result.model.uri, data=data_path, split="validation")


@pytest.mark.usefixtures("result")
def test_partially_labeled_documents_train_base_models_but_not_stacker(calls):
    partial_texts = set(DOCUMENTS["text"][IS_PARTIAL])
    assert partial_texts
    assert all(partial_texts <= texts for texts, _ in calls.fits)
    assert all(partial_texts.isdisjoint(texts) for texts, _ in calls.scorings)


def test_scores_never_exceed_parent_scores(result):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(toy.VOCABULARY, 6)) for _ in range(100)]
    scores = result.classifier.predict_scores(texts)
    for node, parents in enumerate(toy.TAXONOMY.parents):
        assert (scores[:, [node]] <= scores[:, parents]).all()


def test_scores_are_calibrated(result):
    assert result.metrics["test/calibration_error"] < 0.15


def test_score_remains_high_for_text_shorter_than_training_documents(result):
    (scores,) = result.classifier.predict_scores(["owl owllike bird"])
    assert scores[toy.TAXONOMY.index["owl"]] > 0.3


def test_thresholds_are_per_node_only_for_macro_f1(result):
    assert len(set(result.classifier.rule.node_thresholds)) > toy.TAXONOMY.depth
    estimator = hdlflow.EnsembleClassifier(objective="Micro-F1")._validate_hyperparameters()
    assert not estimator._create_tuner(None, NO_CHECKPOINTS).per_node


def test_objective_determines_threshold_search_and_promotion(toy_corpus):
    options = {"name": "hier", "objective": "hierarchical F1", "trials": 2, "c": 1}
    hdlflow.train_svm(**toy_corpus.options | options)
    second = hdlflow.train_svm(**toy_corpus.options | options)
    f1_by_level = [second.metrics[f"validation/l{level}_hier_f1"] for level in (1, 2, 3)]
    assert second.metrics["objective"] == pytest.approx(np.mean(f1_by_level))
    assert "mean hierarchical F1" in second.promotion.reason
    assert hdlflow.load(second.model.uri).objective == "hier_f1"
