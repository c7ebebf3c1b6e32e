"""Margins of many linear SVMs."""

import numpy as np
import pytest
from scipy import sparse

from hdlflow.models.svm.model import LinearWeights

FEATURE_COUNT = 80
COLUMN_COUNT = 300


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("density", [0, 0.05, 1])
def test_margins_equal_matrix_product_for_any_block(to_matrix, density):
    rng = np.random.default_rng(0)
    shape = FEATURE_COUNT, COLUMN_COUNT
    weights = sparse.random_array(shape, density=density, format="csr", dtype=np.float32, rng=rng)
    matrix = rng.random((20, FEATURE_COUNT), np.float32)
    biases = rng.random(COLUMN_COUNT, np.float32)
    linear_weights = LinearWeights(weights, biases)
    margins = linear_weights.compute_margins(to_matrix(matrix))
    assert margins == pytest.approx(matrix @ weights + biases, rel=1e-5)
    # These columns span two of the batches of `compute_margins`.
    rows, columns = np.array([3, 7]), slice(250, 260)
    block = linear_weights.bind_matrix(to_matrix(matrix))(rows, columns)
    assert np.array_equal(block, margins[rows, columns])
