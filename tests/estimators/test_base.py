"""The scikit-learn interface, mostly through the fastest estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer

import hdlflow
from hdlflow import EnsembleClassifier, HdltexClassifier, SvmClassifier
from tests.support import toy

DOCUMENTS = toy.generate_documents(299)
TEXTS = DOCUMENTS["text"].tolist()
LABELS = DOCUMENTS["labels"].tolist()
OWL_TEXT = toy.generate_text(["owl"], np.random.default_rng(0))
MIN_F1 = 0.8


def create_svm(**params):
    return SvmClassifier(**{"taxonomy": toy.TAXONOMY, "trials": 2, "c": 1} | params)


@pytest.fixture(scope="module")
def fitted():
    return create_svm().fit(TEXTS, LABELS)


@pytest.mark.usefixtures("fast_ensemble")
@pytest.mark.parametrize("estimator_class", [SvmClassifier, HdltexClassifier, EnsembleClassifier])
def test_estimator_fits_and_pickles_without_store(
    estimator_class, toy_corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    estimator = estimator_class(taxonomy=toy.TAXONOMY, encoder=toy_corpus.encoder, trials=2)
    estimator = clone(estimator).fit(TEXTS[:240], LABELS[:240])
    assert estimator.score(TEXTS[240:], LABELS[240:]) > MIN_F1
    assert pickle.loads(pickle.dumps(estimator)).predict([OWL_TEXT]) == [["owl"]]
    assert "\n" not in repr(estimator)
    assert not list(tmp_path.iterdir())


def test_svm_fit_writes_no_file(empty_cache):
    create_svm().fit(TEXTS, LABELS)
    assert not empty_cache.exists()


def test_predict_proba_has_one_column_per_class(fitted):
    probabilities = dict(zip(fitted.classes_, fitted.predict_proba([OWL_TEXT])[0], strict=True))
    assert list(probabilities) == toy.TAXONOMY.ids
    assert probabilities["animal"] >= probabilities["bird"] >= probabilities["owl"] > 0.5
    assert probabilities["saw"] < 0.1


@pytest.mark.parametrize(
    "convert",
    [np.array, pd.Series, tuple, lambda texts: pd.DataFrame({"Abstract": texts})],
    ids=["array", "Series", "tuple", "DataFrame"],
)
def test_fit_accepts_each_form_of_x(convert, fitted):
    estimator = create_svm().fit(convert(TEXTS), DOCUMENTS["labels"])
    assert estimator.predict(convert(TEXTS)) == fitted.predict(TEXTS)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.ndarray.tolist])
def test_indicator_matrix_gives_indicator_predictions(convert, fitted):
    estimator = create_svm().fit(TEXTS, convert(toy.TAXONOMY.encode(LABELS).astype(int)))
    assert (estimator.predict(TEXTS) == toy.TAXONOMY.encode(fitted.predict(TEXTS))).all()


@pytest.mark.parametrize("taxonomy", [None, toy.TAXONOMY], ids=["flat", "tree"])
def test_indicator_frame_keeps_its_column_order(taxonomy):
    binarizer = MultiLabelBinarizer(classes=toy.LABELS)
    y = pd.DataFrame(binarizer.fit_transform(LABELS), columns=toy.LABELS)
    estimator = create_svm(taxonomy=taxonomy).fit(TEXTS, y)
    assert estimator.classes_.tolist() == toy.LABELS
    assert binarizer.inverse_transform(estimator.predict([OWL_TEXT])) == [("owl",)]
    assert estimator.classes_[estimator.predict_proba([OWL_TEXT]).argmax()] == "owl"


def test_one_label_per_document_gives_one_prediction_of_same_type():
    y = np.array([10 * toy.LABELS.index(labels[0]) + 5 for labels in LABELS])
    estimator = create_svm(taxonomy=None).fit(TEXTS, y)
    assert estimator.classes_.tolist() == sorted(set(y.tolist()))
    assert (estimator.predict(TEXTS) == y).mean() > MIN_F1
    assert estimator.predict(["", "zzz"]).shape == (2,)


def test_delimited_strings_are_label_lists(fitted):
    estimator = create_svm().fit(TEXTS, [";".join(labels) for labels in LABELS])
    assert estimator.predict(TEXTS) == fitted.predict(TEXTS)


def test_path_labels_define_taxonomy():
    paths = [[f"{toy.TAXONOMY.get_ancestor_ids(x)[0]}/{x}" for x in labels] for labels in LABELS]
    estimator = create_svm(taxonomy=None).fit(TEXTS, paths)
    assert estimator.classifier_.taxonomy.depth == 2
    assert estimator.predict([OWL_TEXT]) == [["animal/owl"]]


def test_validation_data_replaces_internal_split():
    estimator = create_svm().fit(
        TEXTS[:200], LABELS[:200], validation_data=(TEXTS[200:], LABELS[200:])
    )
    assert len(estimator.classifier_.provenance.fitted_hashes) == 200
    assert estimator.best_score_ == pytest.approx(estimator.score(TEXTS[200:], LABELS[200:]))


def test_score_counts_unseen_label_as_missed():
    estimator = create_svm(taxonomy=None).fit(TEXTS, LABELS)
    assert estimator.score([OWL_TEXT], [["owl"]]) == 1
    assert estimator.score([OWL_TEXT], [["owl", "unseen"]]) == 0.5


def test_cross_val_score_accepts_label_lists():
    assert cross_val_score(create_svm(), TEXTS, LABELS, cv=3).min() > MIN_F1


@pytest.mark.parametrize("scoring", ["f1_micro", "average_precision"])
def test_scikit_learn_scorers_accept_indicator_matrix(scoring):
    y = MultiLabelBinarizer().fit_transform(LABELS)
    scores = cross_val_score(create_svm(taxonomy=None), TEXTS, y, cv=2, scoring=scoring)
    assert scores.min() > MIN_F1


def test_cross_val_predict_returns_indicator_matrix():
    y = MultiLabelBinarizer().fit_transform(LABELS)
    assert (cross_val_predict(create_svm(taxonomy=None), TEXTS, y, cv=2) == y).mean() > MIN_F1


def test_grid_search_tunes_pipeline():
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame["text"]), create_svm())
    grid = {"svmclassifier__structure": ["flat", "cascade"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(DOCUMENTS, LABELS)
    assert search.best_score_ > MIN_F1
    assert search.predict(pd.DataFrame({"text": [OWL_TEXT]})) == [["owl"]]
    assert is_classifier(search.best_estimator_)


def test_fit_leaves_hyperparameters_unchanged():
    estimator = create_svm(structure="FLAT", trials="2")
    before = estimator.get_params()
    assert estimator.fit(TEXTS, LABELS).get_params() == before


def test_saved_classifier_loads_with_same_predictions(fitted, tmp_path):
    fitted.classifier_.save(tmp_path)
    assert hdlflow.load(tmp_path).predict(TEXTS)["labels"].tolist() == fitted.predict(TEXTS)


def test_predict_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        create_svm().predict(TEXTS)


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({"trials": 0}, LABELS, "`trials` must be an integer from 1"),
        ({}, LABELS[:-1], "X has 299 documents, and y has 298 rows"),
        ({}, [["dragon"], *LABELS[1:]], r"y\[0\] has 'dragon'"),
        ({}, [None, *LABELS[1:]], r"y\[0\] is missing"),
        ({}, np.ones((299, 3), int), "3 columns, and the taxonomy has 17 nodes"),
        ({}, None, "`y` must be label lists"),
    ],
)
def test_fit_rejects_invalid_input(params, y, message):
    with pytest.raises(hdlflow.InputError, match=message):
        create_svm(**params).fit(TEXTS, y)
