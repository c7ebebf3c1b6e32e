"""Solve many linear SVMs at once, by the dual coordinate descent of Hsieh et al. (2008).

This is LIBLINEAR's method for the hinge loss. Solving a block of labels together reads each
document once for all of them, which is several times faster than solving them one by one.
"""

import numpy as np
from numba import njit
from scipy import sparse

from hdlflow.features.base import Matrix

type ArrayTuple = tuple[np.ndarray, ...]

TOLERANCE = 0.1
_MAX_SPARSE_EPOCHS = 50
_MAX_DENSE_ROUNDS = 12
_EPOCHS_PER_ROUND = 12


def fit_svms(
    matrix: Matrix, rows: np.ndarray, targets: np.ndarray, costs: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit one SVM for each column of `targets`, on the `rows` of `matrix`.

    As in LIBLINEAR, the bias is the weight of a constant feature of 1.

    Args:
        matrix: Features of shape (n_documents, n_features).
        rows: Indices into `matrix`, of shape (n_rows,).
        targets: Booleans of shape (n_rows, n_labels).
        costs: C for each label's negatives and positives, of shape (2, n_labels).
        seed: Seeds the order in which the rows are visited.

    Returns:
        Weights of shape (n_features, n_labels), and biases of shape (n_labels,).
    """
    problem = rows, np.ascontiguousarray(targets), np.ascontiguousarray(costs, dtype=np.float32)
    duals = np.zeros(targets.shape, dtype=np.float32)
    biases = np.zeros(targets.shape[1], dtype=np.float32)
    rng = np.random.default_rng(seed)
    if isinstance(matrix, np.ndarray):
        weights = np.zeros((len(biases), matrix.shape[1]), dtype=np.float32)
        round_violations = np.full(len(biases), np.inf, dtype=np.float32)
        for _ in range(_MAX_DENSE_ROUNDS):
            # A round starts with all rows of the unconverged labels, then shrinks the active set.
            active = np.tile(round_violations >= TOLERANCE, (len(rows), 1))
            state = duals, weights, biases, active
            violations = round_violations
            for epoch in range(_EPOCHS_PER_ROUND):
                order = rng.permutation(np.flatnonzero(active.any(axis=1)))
                violations = _run_dense_epoch(matrix, order, problem, state, violations)
                if epoch == 0:
                    round_violations = violations
                active[:, violations < TOLERANCE] = False
            if (round_violations < TOLERANCE).all():
                break
        return weights.T, biases

    weights = np.zeros((matrix.shape[1], len(biases)), dtype=np.float32)
    # With unsigned indices, Numba omits its check for negative ones.
    columns = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    csr_parts = matrix.indptr.astype(np.int64), columns, matrix.data
    for _ in range(_MAX_SPARSE_EPOCHS):
        order = rng.permutation(len(rows))
        if _run_sparse_epoch(csr_parts, order, problem, (duals, weights, biases)) < TOLERANCE:
            break
    return weights, biases


def drop_small_weights(weights: np.ndarray, min_fraction: float) -> sparse.csc_array:
    """Keep the weights whose magnitude is at least `min_fraction` of their column's largest."""
    features, labels = _find_large_weights(weights, np.float32(min_fraction))
    return sparse.csc_array((weights[features, labels], (features, labels)), weights.shape)


@njit(nogil=True, cache=True)
def _find_large_weights(weights: np.ndarray, fraction: np.float32) -> tuple[np.ndarray, np.ndarray]:
    cutoffs = np.zeros(weights.shape[1], np.float32)
    for feature in range(len(weights)):
        for label in range(len(cutoffs)):
            cutoffs[label] = max(cutoffs[label], fraction * abs(weights[feature, label]))
    features, labels, count = np.empty(weights.size, np.int32), np.empty(weights.size, np.int32), 0
    for feature in range(len(weights)):
        for label in range(len(cutoffs)):
            if 0 < abs(weights[feature, label]) >= cutoffs[label]:
                features[count], labels[count] = feature, label
                count += 1
    return features[:count].copy(), labels[:count].copy()


@njit(inline="always")
def _update_dual(
    margin: np.float32, squared_norm: np.float32, positive: bool, cost: np.float32, dual: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the optimal dual variable, the step along the document, and the absolute gradient."""
    sign = np.float32(1 if positive else -1)
    gradient = sign * margin - np.float32(1)
    optimum = np.float32(min(max(dual - gradient / squared_norm, np.float32(0)), cost))
    return optimum, sign * (optimum - dual), abs(gradient)


@njit(nogil=True, fastmath=True, cache=True)
def _run_sparse_epoch(
    csr_parts: ArrayTuple, order: np.ndarray, problem: ArrayTuple, state: ArrayTuple
) -> float:
    """Update every (row, label) pair in place, and return the largest optimality violation."""
    indptr, columns, values = csr_parts
    rows, targets, costs = problem
    duals, weights, biases = state
    label_count = len(biases)
    margins, steps = np.empty(label_count, np.float32), np.empty(label_count, np.float32)
    max_violation = 0.0
    for index in order:
        start, stop = indptr[rows[index]], indptr[rows[index] + 1]
        squared_norm = np.float32(1)
        for label in range(label_count):
            margins[label] = biases[label]
        for entry in range(start, stop):
            value, column = values[entry], columns[entry]
            squared_norm += value * value
            for label in range(label_count):
                margins[label] += value * weights[column, label]

        updated = False
        for label in range(label_count):
            positive = targets[index, label]
            cost = costs[int(positive), label]
            duals[index, label], steps[label], violation = _update_dual(
                margins[label], squared_norm, positive, cost, duals[index, label]
            )
            if steps[label] != 0:
                biases[label] += steps[label]
                max_violation = max(max_violation, float(violation))
                updated = True

        if updated:
            for entry in range(start, stop):
                value, column = values[entry], columns[entry]
                for label in range(label_count):
                    weights[column, label] += value * steps[label]
    return max_violation


@njit(nogil=True, fastmath=True, cache=True)
def _run_dense_epoch(
    matrix: np.ndarray, order: np.ndarray, problem: ArrayTuple, state: ArrayTuple, slack: np.ndarray
) -> np.ndarray:
    """Update the active (row, label) pairs in place, and return each label's largest violation.

    A pair whose dual is at a bound, with a gradient above the label's `slack`, is deactivated.
    """
    rows, targets, costs = problem
    duals, weights, biases, active = state
    max_violations = np.zeros(len(biases), np.float32)
    for index in order:
        document = matrix[rows[index]]
        squared_norm = np.float32(1) + _compute_dot(document, document)
        for label in range(len(biases)):
            if not active[index, label]:
                continue
            positive, label_weights = targets[index, label], weights[label]
            margin = biases[label] + _compute_dot(document, label_weights)
            duals[index, label], step, violation = _update_dual(
                margin, squared_norm, positive, costs[int(positive), label], duals[index, label]
            )
            if step != 0:
                biases[label] += step
                max_violations[label] = max(max_violations[label], violation)
                for feature in range(len(document)):
                    label_weights[feature] += step * document[feature]
            elif violation > min(slack[label], np.float32(0.5)):
                active[index, label] = False
    return max_violations


@njit(fastmath=True, inline="always")
def _compute_dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for feature in range(len(left)):
        total += left[feature] * right[feature]
    return total
