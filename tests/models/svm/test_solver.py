"""The dual coordinate descent solver."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.svm import LinearSVC

from hdlflow.models.edges import compute_class_weights
from hdlflow.models.svm.solver import fit_svms

ROW_COUNT = 400
FEATURE_COUNT = 30
LABEL_COUNT = 3


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("c", [0.01, 1])
def test_fit_svms_reaches_liblinear_objective(to_matrix, weighted, c):
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(ROW_COUNT, FEATURE_COUNT)) / FEATURE_COUNT**0.5).astype(np.float32)
    margins = matrix @ rng.normal(size=(FEATURE_COUNT, LABEL_COUNT))
    targets = margins + rng.normal(0, 0.4, margins.shape) > [0, 0.6, 1.2]
    class_weights = compute_class_weights(targets.sum(axis=0), ROW_COUNT)
    costs = c * (class_weights if weighted else np.ones((2, LABEL_COUNT)))
    weights, biases = fit_svms(to_matrix(matrix), np.arange(ROW_COUNT), targets, costs, seed=0)

    def compute_objective(label, coefficients, bias):
        signs = np.where(targets[:, label], 1, -1)
        losses = (1 - signs * (matrix @ coefficients + bias)).clip(min=0)
        row_costs = costs[targets[:, label].astype(int), label]
        return (coefficients @ coefficients + bias**2) / 2 + losses @ row_costs

    reference = LinearSVC(C=c, loss="hinge", max_iter=10**5, random_state=0)
    reference.set_params(class_weight="balanced" if weighted else None)
    for label in range(LABEL_COUNT):
        reference.fit(matrix, targets[:, label])
        expected = compute_objective(label, reference.coef_[0], reference.intercept_[0])
        actual = compute_objective(label, weights[:, label], biases[label])
        assert actual == pytest.approx(expected, rel=0.03)
