"""The peer libraries, run in their own Python environment on the files that peers.py writes.

Each peer stays close to its default hyperparameters, and treats every node as a flat label.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer

THREAD_COUNT = len(os.sched_getaffinity(0))
TOP_K = 100
LATENCY_SAMPLE_SIZE = 20

# Maps texts to scores in [0, 1], of shape (n_documents, n_labels).
ScoreFunction = Callable[[list[str]], np.ndarray | sparse.csr_matrix]
# The training feature matrix, and the function that vectorizes other texts.
FittedVectorizer = tuple[sparse.csr_matrix, Callable[[list[str]], sparse.csr_matrix]]


def _fit_sklearn_tfidf(texts: list[str]) -> FittedVectorizer:
    tfidf = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, dtype=np.float32)
    matrix = tfidf.fit_transform(texts).sorted_indices()
    return matrix, lambda batch: tfidf.transform(batch).sorted_indices()


def _fit_pecos_tfidf(texts: list[str]) -> FittedVectorizer:
    from pecos.utils.featurization.text.vectorizers import Tfidf

    config = {"ngram_range": (1, 2), "min_df_cnt": 2, "sublinear_tf": True, "add_one_idf": True}
    # PECOS splits on spaces only.
    tokenized_texts = _tokenize_texts(texts)
    tfidf = Tfidf.train(tokenized_texts, config | {"threads": THREAD_COUNT})
    transform = partial(tfidf.predict, threads=THREAD_COUNT)
    return transform(tokenized_texts), lambda batch: transform(_tokenize_texts(batch))


def _tokenize_texts(texts: list[str]) -> list[str]:
    """Return each text as lowercase, space-separated tokens."""
    return [" ".join(re.findall(r"\w+", text.lower())) for text in texts]


def fit_pecos(
    texts: list[str],
    y_true: sparse.csr_matrix,
    directory: Path,
    fit_vectorizer: Callable[[list[str]], FittedVectorizer] = _fit_sklearn_tfidf,
) -> ScoreFunction:
    """Fit PECOS XR-Linear."""
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel

    matrix, transform = fit_vectorizer(texts)
    clusters = Indexer.gen(LabelEmbeddingFactory.create(y_true, matrix, method="pifa"))
    model_path = str(directory / "pecos")
    XLinearModel.train(matrix, y_true, C=clusters, threads=THREAD_COUNT).save(model_path)
    model = XLinearModel.load(model_path, is_predict_only=True)
    return lambda batch: model.predict(transform(batch), only_topk=TOP_K, threads=THREAD_COUNT)


def fit_libmultilabel(texts: list[str], y_true: sparse.csr_matrix, _: Path) -> ScoreFunction:
    """Fit LibMultiLabel's linear model with thresholding."""
    from libmultilabel import linear

    matrix, transform = _fit_sklearn_tfidf(texts)
    # One thread: more give the same model, and are slower on busy cores.
    model = linear.train_thresholding(y_true, matrix.astype(float), options="-m 1", verbose=False)
    return lambda batch: expit(linear.predict_values(model, transform(batch).astype(float)))


def fit_omikuji(texts: list[str], y_true: sparse.csr_matrix, directory: Path) -> ScoreFunction:
    """Fit Omikuji on the documents that have a label."""
    from omikuji import Model

    matrix, transform = _fit_sklearn_tfidf(texts)
    examples = [(labels, row) for labels, row in zip(y_true, matrix, strict=True) if labels.nnz]
    train_path = directory / "omikuji.txt"
    with train_path.open("w") as file:
        print(len(examples), matrix.shape[1], y_true.shape[1], file=file)
        for labels, row in examples:
            features = map("{}:{:.6f}".format, row.indices, row.data)
            print(",".join(map(str, labels.indices)), *features, file=file)
    model = Model.train_on_data(str(train_path), n_threads=THREAD_COUNT)

    def predict_scores(batch: list[str]) -> np.ndarray:
        scores = np.zeros((len(batch), y_true.shape[1]))
        for index, row in enumerate(transform(batch)):
            for label, score in model.predict(zip(row.indices, row.data, strict=True), top_k=TOP_K):
                scores[index, label] = score
        return scores

    return predict_scores


def fit_fasttext(texts: list[str], y_true: sparse.csr_matrix, directory: Path) -> ScoreFunction:
    """Fit fastText with the one-versus-all loss."""
    from fasttext import train_supervised

    train_path = directory / "fasttext.txt"
    with train_path.open("w", encoding="utf-8") as file:
        for labels, text in zip(y_true, _tokenize_texts(texts), strict=True):
            print(*(f"__label__{label}" for label in labels.indices), text, file=file)
    model = train_supervised(
        str(train_path), loss="ova", epoch=50, lr=0.5, thread=THREAD_COUNT, verbose=0
    )

    def predict_scores(batch: list[str]) -> np.ndarray:
        scores = np.zeros((len(batch), y_true.shape[1]))
        predictions = model.predict(_tokenize_texts(batch), k=TOP_K)
        for row, labels, probabilities in zip(scores, *predictions, strict=True):
            row[[int(label.removeprefix("__label__")) for label in labels]] = probabilities
        return scores.clip(max=1)

    return predict_scores


def fit_sklearn(texts: list[str], y_true: sparse.csr_matrix, _: Path) -> ScoreFunction:
    """Fit scikit-learn's one-versus-rest LinearSVC with balanced class weights."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    matrix, transform = _fit_sklearn_tfidf(texts)
    model = OneVsRestClassifier(LinearSVC(class_weight="balanced"), n_jobs=THREAD_COUNT)
    model.fit(matrix, y_true.astype(int))
    return lambda batch: expit(model.decision_function(transform(batch)))


PEERS: dict[str, Callable[..., ScoreFunction]] = {
    "pecos": fit_pecos,
    "libmultilabel": fit_libmultilabel,
    "omikuji": fit_omikuji,
    "fasttext": fit_fasttext,
    "sklearn": fit_sklearn,
}
# The speed benchmark also runs PECOS with its native TF-IDF.
ALL_PEERS = PEERS | {"pecos_native_tfidf": partial(fit_pecos, fit_vectorizer=_fit_pecos_tfidf)}


def main(peer: str, directory: Path) -> None:
    """Fit `peer` on the files in `directory`, and write its scores and timings there."""
    texts = json.loads((directory / "texts.json").read_text())
    y_true = np.load(directory / "y_true.npy")
    # Some peers fail on a label without training examples, and none could predict it.
    has_support = y_true.any(axis=0)
    start = time.perf_counter()
    y_train = sparse.csr_matrix(y_true[:, has_support], dtype=np.float32)
    predict_scores = ALL_PEERS[peer](texts["train"], y_train, directory)
    seconds = {"fit": time.perf_counter() - start}

    for split in ("validation", "test"):
        start = time.perf_counter()
        peer_scores = predict_scores(texts[split])
        seconds[split] = time.perf_counter() - start
        scores = np.zeros((len(texts[split]), y_true.shape[1]), np.float32)
        scores[:, has_support] = sparse.csr_matrix(peer_scores).toarray()
        np.save(directory / f"{split}.npy", scores)
    latencies = []
    for text in texts["test"][:LATENCY_SAMPLE_SIZE]:
        start = time.perf_counter()
        predict_scores([text])
        latencies.append(time.perf_counter() - start)
    seconds["latency"] = float(np.median(latencies))
    (directory / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
