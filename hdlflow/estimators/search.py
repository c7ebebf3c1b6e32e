"""The Optuna searches: for C, which refits the SVMs, and for thresholds, which refits nothing."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import optuna
from scipy import sparse

from hdlflow.io.storage import compute_digest
from hdlflow.metrics.classification import compute_level_f1
from hdlflow.options import C_RANGE
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, Arrays, CheckpointStore
from hdlflow.runtime.console import create_progress_bar, suppress_logging
from hdlflow.runtime.parallel import parallel_map
from hdlflow.thresholding.evaluator import SparseThresholdEvaluator
from hdlflow.thresholding.rule import ThresholdRule

logger = logging.getLogger(__name__)

_SWEEP_QUANTILES = np.linspace(0.02, 0.94, 24)
_MIN_THRESHOLD = 1e-4
# Node scales can be small, so a level's threshold can exceed 1.
_MAX_THRESHOLD = 1000
_THRESHOLD_GROWTH = 1.1
_THRESHOLD_DECIMALS = 4
# Optuna searches this many sweep candidates to either side of the sweep's result.
_SEARCH_RADIUS = 4


@dataclass(frozen=True)
class Trial:
    """The validation result of one set of thresholds, and of one C if `c` is set.

    `f1_by_level` has the objective of each level that has validation labels.
    `overprediction_level` is the first level at which the mean label count exceeds its limit, or
    infinity.
    """

    thresholds: tuple[float, ...]
    f1_by_level: dict[int, float]
    overprediction_level: float = math.inf
    c: float | None = None

    @property
    def value(self) -> float:
        """The objective that every search maximizes: the mean over the levels."""
        return sum(self.f1_by_level.values()) / max(len(self.f1_by_level), 1)

    def to_arrays(self) -> Arrays:
        return {
            "thresholds": self.thresholds,
            "f1_by_level": list(self.f1_by_level.items()),
            "overprediction_level": self.overprediction_level,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        f1_by_level = {int(level): float(f1) for level, f1 in arrays["f1_by_level"]}
        thresholds = tuple(map(float, arrays["thresholds"]))
        return cls(thresholds, f1_by_level, float(arrays["overprediction_level"]))


def select_best_trial(trials: Sequence[Trial], max_level: float = math.inf) -> Trial:
    """Return the trial with the highest value, preferring no overprediction to `max_level`."""
    return max(
        trials, key=lambda trial: (min(trial.overprediction_level, max_level + 1), trial.value)
    )


@dataclass(frozen=True)
class ThresholdObjective:
    """Evaluates thresholds. Only the hierarchical objective needs `y_true`."""

    evaluator: SparseThresholdEvaluator
    y_true: sparse.csc_array | None
    levels: list[int]
    objective: str
    max_mean_labels: float

    def evaluate(self, rule: ThresholdRule) -> Trial:
        pair_mask = self.evaluator.apply(rule)
        counts = self.evaluator.count(pair_mask)
        y_pred = None if self.y_true is None else self.evaluator.to_matrix(pair_mask)
        f1_by_level = {
            level: compute_level_f1(
                self.objective, rule.taxonomy, level, self.y_true, y_pred, counts
            )
            for level in self.levels
        }
        label_counts = self.evaluator.count_labels(pair_mask)
        overpredicted = np.flatnonzero(label_counts > self.max_mean_labels).tolist()
        return Trial(rule.thresholds, f1_by_level, min(overpredicted, default=math.inf))


class ThresholdSearch:
    """Searches one threshold per level on validation `scores` of shape (n_documents, n_nodes).

    It fills in the thresholds of `rule`. Those that return more than `max_mean_labels` labels per
    document rank last.
    """

    def __init__(
        self,
        rule: ThresholdRule,
        y_true: np.ndarray,
        scores: np.ndarray,
        objective: str = "macro_f1",
        max_mean_labels: float = math.inf,
    ) -> None:
        self._rule = rule
        self._objective = objective
        self._max_mean_labels = max_mean_labels
        self._y_true = y_true
        self._scores = np.ascontiguousarray(scores)
        self._candidates = {}
        for level, positives in self._rule.get_scaled_positive_scores(scores, y_true).items():
            # Quantiles of the true labels' scores suit any model's scale.
            positives = positives[positives > 0]
            quantiles = np.quantile(positives, _SWEEP_QUANTILES) if len(positives) else [0.5]
            # With node scales, 0.5 gives each node its theoretically optimal threshold.
            theoretical = [] if rule.node_scales is None else [0.5]
            self._candidates[level] = np.unique(_round_down([*quantiles, *theoretical]))

    def to_rule(self, trial: Trial) -> ThresholdRule:
        """Return the rule with the thresholds of `trial`."""
        return replace(self._rule, thresholds=trial.thresholds)

    def sweep(self) -> Trial:
        """Run one pass of coordinate ascent over each level's candidates, from the top down."""
        thresholds = {level: float(np.median(values)) for level, values in self._candidates.items()}
        best = Trial(self._build_rule({}).thresholds, {})
        for level, values in self._candidates.items():
            objective = self._build_objective(thresholds | {level: values[0]})
            rules = (self._build_rule(thresholds | {level: value}) for value in values)
            trials = parallel_map(objective.evaluate, rules, max_threads=1, distributed=True)
            best = select_best_trial(list(trials), level)
            # The quantiles may all be too low. Raising the threshold ends at the fallback label.
            while (
                best.overprediction_level == level and best.thresholds[level - 1] < _MAX_THRESHOLD
            ):
                threshold = best.thresholds[level - 1] * _THRESHOLD_GROWTH + _MIN_THRESHOLD
                best = objective.evaluate(self._build_rule(thresholds | {level: threshold}))
            thresholds[level] = best.thresholds[level - 1]
        return best

    def optimize(
        self, trial_count: int, seed: int, checkpoints: CheckpointStore = NO_CHECKPOINTS
    ) -> list[Trial]:
        """Run Optuna around the result of the sweep, which is the first trial.

        After an interruption, the seeded sampler repeats its suggestions, and their results are
        read from `checkpoints`.
        """
        settings = f"{self._rule.min_depth} {self._rule.top_down} {self._max_mean_labels}"
        checkpoints = checkpoints.create_child(compute_digest(settings, self._scores.data))

        def run_trial(key: str, compute: Callable[[], Trial]) -> Trial:
            return Trial.from_arrays(checkpoints.get_or_compute(key, lambda: compute().to_arrays()))

        start = run_trial("sweep", self.sweep).thresholds
        bounds = {level: self._get_bounds(level, start[level - 1]) for level in self._candidates}
        objective = self._build_objective({level: low for level, (low, _) in bounds.items()})
        study = _create_study(seed, random_trial_count=10)
        study.enqueue_trial({f"l{level}": start[level - 1] for level in bounds})
        trials = []
        with create_progress_bar("Searching thresholds", trial_count, "trials") as progress:
            for _ in range(trial_count):
                sample = study.ask()
                rule = self._build_rule(
                    {level: sample.suggest_float(f"l{level}", *bounds[level]) for level in bounds}
                )
                trials.append(run_trial(str(rule.thresholds), partial(objective.evaluate, rule)))
                is_feasible = trials[-1].overprediction_level == math.inf
                study.tell(sample, trials[-1].value if is_feasible else trials[-1].value - 1)
                progress.update()
        return trials

    def _build_rule(self, thresholds: dict[int, float]) -> ThresholdRule:
        """A level without a threshold inherits that of the level above."""
        filled = [0.5]
        for level in range(1, self._rule.taxonomy.depth + 1):
            filled.append(round(float(thresholds.get(level, filled[-1])), _THRESHOLD_DECIMALS))
        return replace(self._rule, thresholds=tuple(filled[1:]))

    def _build_objective(self, min_thresholds: dict[int, float]) -> ThresholdObjective:
        lowest_rule = self._build_rule(min_thresholds)
        evaluator = SparseThresholdEvaluator(lowest_rule, self._scores, self._y_true)
        y_true = sparse.csc_array(self._y_true) if self._objective == "hier_f1" else None
        levels = list(self._candidates)
        return ThresholdObjective(evaluator, y_true, levels, self._objective, self._max_mean_labels)

    def _get_bounds(self, level: int, threshold: float) -> tuple[float, float]:
        values = self._candidates[level]
        index = int(np.searchsorted(values, threshold))
        low, high = values.take([index - _SEARCH_RADIUS, index + _SEARCH_RADIUS], mode="clip")
        return min(float(low), threshold), max(float(high), threshold)


def _round_down(scores: Sequence[float]) -> np.ndarray:
    """Return the highest rounded thresholds that `scores` still pass."""
    scale = 10**_THRESHOLD_DECIMALS
    return (np.floor(np.asarray(scores, np.float64) * scale) / scale).clip(min=_MIN_THRESHOLD)


def search_c[Fit](
    fit: Callable[[float], tuple[Fit, Trial]], initial_c: float, fit_count: int, seed: int
) -> tuple[Fit, list[Trial]]:
    """Call `fit` for `fit_count` values of C, and return the best fit and all trials."""
    study = _create_study(seed, random_trial_count=0)
    trials: list[Trial] = []
    for _ in range(fit_count):
        next_c = _expand_bracket(trials) if trials else initial_c
        if next_c is not None:
            study.enqueue_trial({"c": next_c})
        sample = study.ask()
        bounds = _narrow_bracket(trials) if next_c is None else C_RANGE
        c = sample.suggest_float("c", *bounds, log=True)
        c = c if c == initial_c else float(f"{c:.3g}")
        result, trial = fit(c)
        trials.append(replace(trial, c=c))
        study.tell(sample, trial.value)
        by_level = " ".join(f"l{level} {f1:.3f}" for level, f1 in trial.f1_by_level.items())
        logger.info(f"C = {c:<7g} validation F1: {by_level}")
        if select_best_trial(trials) is trials[-1]:
            best_result = result
    return best_result, trials


def _expand_bracket(trials: Sequence[Trial]) -> float | None:
    """Return the next power of ten if the best C is the lowest or the highest so far."""
    values = sorted(trial.c or 0 for trial in trials)
    best_c = select_best_trial(trials).c or 0
    if best_c == values[0] > C_RANGE[0]:
        return max(best_c / 10, C_RANGE[0])
    if best_c == values[-1] < C_RANGE[1]:
        return min(best_c * 10, C_RANGE[1])
    return None


def _narrow_bracket(trials: Sequence[Trial]) -> tuple[float, float]:
    """Return the middle of the wider gap next to the best C; on a tie, toward the better neighbor.

    A fit is too expensive to spend on the ends of the range, or close to an earlier value.
    """
    ordered = sorted(trials, key=lambda trial: trial.c or 0)
    best = select_best_trial(trials)
    index = ordered.index(best)
    neighbors = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
    log_c = math.log(best.c or 1)
    gaps = [(math.log(trial.c or 1) - log_c, trial.value) for trial in neighbors]
    gap, _ = max(gaps, key=lambda pair: (round(abs(pair[0]), 2), pair[1]))
    low, high = sorted(math.exp(log_c + fraction * gap) for fraction in (0.3, 0.6))
    return low, high


def _create_study(seed: int, random_trial_count: int) -> optuna.Study:
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trial_count)
    with suppress_logging("optuna.storages"):
        return optuna.create_study(direction="maximize", sampler=sampler)
