"""The file format of stored predictions."""

import numpy as np

from hdlflow.metrics.stored_predictions import StoredPredictions
from tests.support import toy


def test_stored_predictions_round_trip_with_empty_predictions(tmp_path):
    y_true = toy.generate_labels(np.random.default_rng(0), toy.TAXONOMY, 9)
    hashes, path = np.arange(len(y_true), dtype=np.uint64), tmp_path / "predictions.npz"

    StoredPredictions.from_dense(hashes, y_true, np.zeros_like(y_true), "").save(path)
    loaded = StoredPredictions.load(path)

    assert (loaded.y_true.toarray() == y_true).all()
    assert loaded.y_pred.shape == y_true.shape
    assert loaded.y_pred.nnz == 0
