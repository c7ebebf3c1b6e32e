"""Summary tables of a data set and of an evaluation."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.splits import SPLITS
from hdlflow.inference.classifier import Classifier
from hdlflow.metrics.bootstrap import PairedBootstrap
from hdlflow.metrics.classification import OBJECTIVE_NAMES
from hdlflow.metrics.report import EvaluationReport
from hdlflow.models.base import LabeledTexts
from hdlflow.thresholding.calibration import PRECISION_GRID

_TARGET_PRECISIONS = PRECISION_GRID[20::5]
_SUMMARY_PRECISION = 0.8
_MAX_LABEL_COUNT = 6
_MAX_INTERVAL_ROWS = 1000


def format_f1_table(metrics: Mapping[str, float]) -> str:
    """Format the F1 scores among a run's metrics, with one line for each split and level."""
    rows = []
    for key in metrics:
        if match := re.fullmatch(r"(\w+)/l(\d+)_hier_f1", key):
            split, level = match.groups()
            scores = [metrics[f"{split}/l{level}_{name}"] for name in OBJECTIVE_NAMES]
            rows.append([split, level, *scores])
    table = pd.DataFrame(rows, columns=["split", "level", *OBJECTIVE_NAMES.values()])
    return table.to_string(index=False, float_format="%.3f") if rows else "No labels to score."


def format_sample_sizes(classifier: Classifier) -> str:
    """Return the row count of each held-out split and, if it is small, the objective's interval."""
    provenance, lines = classifier.provenance, []
    for split, predictions in provenance.predictions.items():
        is_pooled = len(predictions) > len(provenance.split_hashes[split])
        line = f"{split}: {len(predictions):,} {'cross-validated ' if is_pooled else ''}rows"
        if len(predictions) < _MAX_INTERVAL_ROWS and predictions.y_true.nnz:
            bootstrap = PairedBootstrap(classifier.taxonomy, predictions, predictions)
            value, low, high = bootstrap.estimate_objective(classifier.objective)
            name = OBJECTIVE_NAMES[classifier.objective]
            line += f", mean {name} {value:.3f} (95% interval {low:.3f} to {high:.3f})"
        lines.append(line)
    return "\n".join(lines)


def build_label_count_table(dataset: Dataset) -> pd.DataFrame:
    """Tabulate the percentage of each split's documents with 0, 1, ... most specific labels.

    This is Table 1 of the HDLTex++ paper.
    """
    bin_names = [*map(str, range(_MAX_LABEL_COUNT)), f"{_MAX_LABEL_COUNT}+"]
    rows = []
    for split, y_true in _iter_split_labels(dataset):
        counts = dataset.taxonomy.count_most_specific(y_true).clip(max=_MAX_LABEL_COUNT)
        percentages = 100 * np.bincount(counts, minlength=len(bin_names)) / len(counts)
        rows.append([split, len(counts), *percentages.round(2)])
    return pd.DataFrame(rows, columns=["split", "documents", *bin_names])


def build_imbalance_table(dataset: Dataset) -> pd.DataFrame:
    """Tabulate support, MeanIR and CVIR by level and split, over the nodes that have documents.

    This is Table 2 of the HDLTex++ paper.
    """
    rows = []
    for split, y_true in _iter_split_labels(dataset):
        node_support = y_true.sum(axis=0)
        for level in range(1, dataset.taxonomy.depth + 1):
            support = node_support[dataset.taxonomy.get_level_nodes(level)]
            support = support[support > 0]
            if len(support):
                summary = len(support), support.mean(), support.min(), support.max()
                rows.append((level, split, *summary, *compute_imbalance_ratios(support)))
    columns = ["level", "split", "nodes", "mean", "min", "max", "mean_ir", "cvir"]
    table = pd.DataFrame(rows, columns=columns).round(2)
    return table.sort_values("level", kind="stable", ignore_index=True)


def compute_imbalance_ratios(support: np.ndarray) -> tuple[float, float]:
    """Return MeanIR and CVIR (equations 1 to 3 of the paper) for `support` of shape (n_nodes,)."""
    ratios = support.max() / support
    standard_deviation = ratios.std(ddof=1) if len(ratios) > 1 else 0.0
    return float(ratios.mean()), float(standard_deviation / ratios.mean())


def _iter_split_labels(dataset: Dataset) -> Iterator[tuple[str, sparse.csr_array]]:
    for split in (*SPLITS, "all"):
        rows = dataset.get_labeled_rows(split)
        if len(rows):
            yield split, dataset.taxonomy.encode_sparse(rows["labels"])


def build_precision_table(
    classifier: Classifier, examples: LabeledTexts, report: EvaluationReport
) -> pd.DataFrame:
    """Tabulate the measured precision and the coverage for each target precision (`asked`).

    A level's coverage is the fraction of documents with a label at that level. Flagged documents
    get no label, as in `Classifier.predict`.
    """
    taxonomy = classifier.taxonomy
    probabilities = classifier.calibrator.transform(report.scores)
    rows = []
    for target in _TARGET_PRECISIONS:
        y_pred = classifier.precision_thresholds.apply(probabilities, target)
        is_correct = report.y_true[taxonomy.select_most_specific(y_pred)]
        precision = is_correct.mean() if len(is_correct) else np.nan
        coverage = {
            f"l{level}_coverage": y_pred[:, taxonomy.get_level_nodes(level)].any(axis=1).mean()
            for level in range(1, taxonomy.depth + 1)
        }
        rows.append({"asked": target, "precision": precision, "labels": len(is_correct)} | coverage)
    return pd.DataFrame(rows)


def format_precision_summary(table: pd.DataFrame) -> str:
    """Summarize the row of `build_precision_table` for a target precision of 0.8."""
    row = table.set_index("asked").loc[_SUMMARY_PRECISION]
    if not row["labels"]:
        return f"With --precision {_SUMMARY_PRECISION}, no label is predicted."
    coverage = " / ".join(f"{fraction:.0%}" for fraction in row.filter(like="coverage"))
    return (
        f"With --precision {_SUMMARY_PRECISION}, {row['precision']:.1%} of {row['labels']:,.0f} "
        f"labels are correct. Document coverage by level: {coverage}."
    )
