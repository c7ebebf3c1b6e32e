"""Differences between two models on the same documents, with paired bootstrap intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from hdlflow.metrics.classification import (
    OBJECTIVE_NAMES,
    ConfusionCounts,
    CountMatrices,
    build_count_matrices,
    build_hierarchical_count_matrices,
)
from hdlflow.metrics.report import iter_support_bins
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.taxonomy.hierarchy import Taxonomy

RESAMPLE_COUNT = 1000
INTERVAL_QUANTILES = (0.025, 0.975)
_RESAMPLE_BATCH_SIZE = 50


@dataclass(frozen=True)
class Difference:
    """A metric of two models, and the 95% interval `[low, high]` of `candidate - baseline`."""

    baseline: float
    candidate: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, values: np.ndarray) -> Self:
        """Summarize `values`, of shape `(2, 1 + n_resamples)`. Column 0 is the original sample."""
        baseline, candidate = values
        low, high = np.quantile(candidate[1:] - baseline[1:], INTERVAL_QUANTILES).tolist()
        return cls(float(baseline[0]), float(candidate[0]), low, high)

    @property
    def gain(self) -> float:
        """The candidate's value minus the baseline's."""
        return self.candidate - self.baseline

    @property
    def conclusion(self) -> str:
        """Whether the candidate is "better" or "worse", if the interval excludes 0."""
        return "better" if self.low > 0 else "worse" if self.high < 0 else "no clear difference"

    def __str__(self) -> str:
        return (
            f"{self.candidate:.4f} against {self.baseline:.4f}, a difference of {self.gain:+.4f} "
            f"(95% interval {self.low:+.4f} to {self.high:+.4f})"
        )


@dataclass(frozen=True, repr=False)
class PairedBootstrap:
    """Compares the predictions of two models for the same documents, in the same order."""

    taxonomy: Taxonomy
    baseline: StoredPredictions
    candidate: StoredPredictions

    @cached_property
    def levels(self) -> list[int]:
        """The levels at which at least one document has a true label."""
        return np.unique(self.taxonomy.levels[self.baseline.y_true.indices]).tolist()

    def compare_objective(self, objective: str = "macro_f1") -> Difference:
        """Compare the mean of `objective` over the levels, which is what a search maximizes."""
        values = [self._resample_level_f1(objective, level) for level in self.levels]
        return Difference.from_samples(np.mean(values, axis=0))

    def estimate_objective(self, objective: str) -> tuple[float, float, float]:
        """Return the candidate's objective, and the bounds of its 95% interval.

        Resampling cannot show errors that the sample lacks, so the interval is at least as wide
        as the exact binomial interval for a sample without any.
        """
        by_level = [self._resample_level_f1(objective, level)[1] for level in self.levels]
        value, *resampled = np.mean(by_level, axis=0).tolist()
        # Rare nodes drop out of a resample, which shifts its macro-F1.
        low, high = value + np.quantile(resampled, INTERVAL_QUANTILES) - np.median(resampled)
        factor = INTERVAL_QUANTILES[0] ** (1 / len(self.candidate))
        low, high = min(low, value * factor), max(high, 1 - (1 - value) * factor)
        return value, max(low, 0), min(high, 1)

    def compare_by_level(self) -> Iterator[tuple[int, str, Difference]]:
        """Yield the level, the metric's display name and the difference, for each objective."""
        for level, (objective, name) in product(self.levels, OBJECTIVE_NAMES.items()):
            yield level, name, Difference.from_samples(self._resample_level_f1(objective, level))

    def compare_by_support(self, support: np.ndarray) -> Iterator[tuple[str, int, Difference]]:
        """Yield the name, node count and macro-F1 difference of each bin of training `support`."""
        for name, nodes in iter_support_bins(support, np.unique(self.baseline.y_true.indices)):
            yield name, len(nodes), Difference.from_samples(self._resample_f1(nodes))

    def compare_by_node(self) -> pd.DataFrame:
        """Return the F1 of each node with a true label, from the largest gain to the largest loss.

        The order weights a difference by the square root of the node's support, because the F1
        of a node with one document changes from 0 to 1 by chance.
        """
        baseline, candidate = (samples[0] for samples in self._resampled_counts)
        differences = candidate.f1 - baseline.f1
        columns = {
            "id": self.taxonomy.ids,
            "name": self.taxonomy.names,
            "level": self.taxonomy.levels,
            "documents": baseline.support,
            "baseline": baseline.f1,
            "candidate": candidate.f1,
            "difference": differences,
        }
        order = np.argsort(-differences * np.sqrt(baseline.support), kind="stable")
        return pd.DataFrame(columns).iloc[order[baseline.support[order] > 0]]

    @cached_property
    def _resampled_counts(self) -> list[list[ConfusionCounts]]:
        return [
            list(iter_resampled_counts(build_count_matrices(model.y_true, model.y_pred)))
            for model in (self.baseline, self.candidate)
        ]

    def _resample_level_f1(self, objective: str, level: int) -> np.ndarray:
        """Return both models' `objective` at `level`, of shape `(2, 1 + n_resamples)`."""
        if objective != "hier_f1":
            return self._resample_f1(self.taxonomy.get_level_nodes(level), objective == "micro_f1")
        values = []
        for model in (self.baseline, self.candidate):
            labels = model.y_true, model.y_pred
            matrices = build_hierarchical_count_matrices(self.taxonomy, *labels, level)
            values.append([counts.macro_f1 for counts in iter_resampled_counts(matrices)])
        return np.array(values)

    def _resample_f1(self, nodes: np.ndarray, micro: bool = False) -> np.ndarray:
        """Return both models' macro-F1 or micro-F1 of `nodes`, of shape `(2, 1 + n_resamples)`."""
        values = []
        for samples in self._resampled_counts:
            subsets = (counts.select_nodes(nodes) for counts in samples)
            values.append(
                [(subset.sum_nodes() if micro else subset).macro_f1 for subset in subsets]
            )
        return np.array(values)


def iter_resampled_counts(matrices: CountMatrices) -> Iterator[ConfusionCounts]:
    """Yield the counts of the original sample, and then of `RESAMPLE_COUNT` bootstrap resamples.

    The seed is fixed, so calls with the same number of documents draw the same resamples.
    """
    row_count, rng = matrices[0].shape[0], np.random.default_rng(0)
    yield ConfusionCounts(*(matrix.sum(axis=0) for matrix in matrices))
    for _ in range(RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        resamples = rng.integers(row_count, size=(_RESAMPLE_BATCH_SIZE, row_count))
        weights = np.array([np.bincount(rows, minlength=row_count) for rows in resamples], np.int32)
        sums = (np.ascontiguousarray(weights @ matrix) for matrix in matrices)
        yield from map(ConfusionCounts, *sums, strict=True)
