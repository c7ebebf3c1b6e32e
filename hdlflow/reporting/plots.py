"""The plots of an evaluation."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hdlflow.metrics.report import EvaluationReport, compute_reliability_curve
from hdlflow.thresholding.evaluator import SparseThresholdEvaluator
from hdlflow.thresholding.rule import ThresholdRule

_MAX_PANEL_COLUMNS = 3
_CURVE_POINT_COUNT = 20


def plot_f1_by_support(report: EvaluationReport) -> Figure:
    """Plot each node's F1 against its training support, with the means of up to 8 bins."""
    figure, panels = _create_level_panels(report, "F1 of each node by training support")
    for level, axes in panels.items():
        nodes = report.taxonomy.get_level_nodes(level)
        nodes = nodes[report.counts.support[nodes] > 0]
        support, f1 = report.train_support[nodes], report.counts.f1[nodes]
        axes.scatter(support, f1, s=14, alpha=0.45, linewidths=0, label="node")
        bins = np.array_split(np.argsort(support), max(1, min(8, len(nodes) // 5)))
        trend = [(np.median(support[indices]), f1[indices].mean()) for indices in bins]
        axes.plot(*zip(*trend, strict=True), "o-", color="C1", markersize=4, label="mean")
        axes.set_xscale("symlog", linthresh=1)
        axes.set(xlabel="training documents", ylabel="F1")
    figure.axes[0].legend()
    return figure


def plot_threshold_curves(report: EvaluationReport, rule: ThresholdRule) -> Figure:
    """Plot each level's metrics against its threshold, with the other thresholds fixed."""
    figure, panels = _create_level_panels(report, "Metrics by threshold, with other levels fixed")
    positive_scores = rule.get_scaled_positive_scores(report.scores, report.y_true)
    for level, axes in panels.items():
        nodes = report.taxonomy.get_level_nodes(level)
        selected = rule.thresholds[level - 1]
        low, high = np.quantile(positive_scores[level], [0.05, 0.98])
        grid = np.sort([selected, *np.linspace(max(low, selected / 4), high, _CURVE_POINT_COUNT)])
        above, below = rule.thresholds[: level - 1], rule.thresholds[level:]
        rules = [replace(rule, thresholds=(*above, threshold, *below)) for threshold in grid]
        evaluator = SparseThresholdEvaluator(rules[0], report.scores, report.y_true)
        points = [
            evaluator.count(evaluator.apply(candidate)).select_nodes(nodes).compute_averages()
            for candidate in rules
        ]
        for name in ("macro_f1", "micro_f1", "micro_precision", "micro_recall"):
            style = "-" if name.endswith("f1") else ":"
            label = name.replace("_", " ").replace("f1", "F1")
            axes.plot(grid, [point[name] for point in points], style, label=label)
        axes.axvline(selected, color="gray", linewidth=1, label="selected threshold")
        axes.set(xlabel="threshold")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def plot_reliability(report: EvaluationReport) -> Figure:
    """Plot each level's reliability diagram, with error bars of two standard errors."""
    figure, panels = _create_level_panels(report, "Reliability diagram")
    for level, axes in panels.items():
        nodes = report.taxonomy.get_level_nodes(level)
        curve = compute_reliability_curve(report.y_true[:, nodes], report.output_scores[:, nodes])
        scores, fractions = curve["mean_score"], curve["positive_fraction"]
        standard_errors = np.sqrt((scores * (1 - scores) / curve["pair_count"]).to_numpy(float))
        axes.plot([0, 1], [0, 1], color="gray", linewidth=1, label="perfectly calibrated")
        axes.errorbar(scores, fractions, 2 * standard_errors, fmt="o-", label="model")
        axes.set(xlabel="mean score", ylabel="fraction of positives")
    figure.axes[0].legend()
    return figure


def plot_precision_coverage(table: pd.DataFrame) -> Figure:
    """Plot the result of `build_precision_table` against coverage and against the target."""
    figure = Figure((9, 4), dpi=90, layout="constrained")
    figure.suptitle("Precision by coverage and by target precision")
    coverage_axes, target_axes = figure.subplots(1, 2, sharey=True)
    targets, precisions = table["asked"], table["precision"]
    for level, column in enumerate(table.filter(like="coverage"), start=1):
        style = {"linestyle": ["-", "--", ":"][(level - 1) % 3], "markersize": 3 + 6 / level}
        coverage_axes.plot(table[column], precisions, marker="o", label=f"level {level}", **style)
    coverage_axes.set(xlabel="document coverage", ylabel="precision", xlim=(0, 1.03))
    target_axes.plot(targets, targets, color="gray", linewidth=1, label="target")
    target_axes.plot(targets, precisions, "o-", markersize=4, label="measured")
    target_axes.set(xlabel="target precision")
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.legend()
    return figure


def _create_level_panels(report: EvaluationReport, title: str) -> tuple[Figure, dict[int, Axes]]:
    column_count = min(len(report.levels), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(report.levels) / column_count)
    figure = Figure((max(4 * column_count, 6), 3.4 * row_count + 0.8), dpi=90, layout="constrained")
    figure.suptitle(title)
    panels = {}
    for index, level in enumerate(report.levels, start=1):
        panels[level] = figure.add_subplot(row_count, column_count, index)
        panels[level].set(title=f"Level {level}", ylim=(-0.03, 1.03))
        panels[level].grid(alpha=0.25)
    return figure, panels
