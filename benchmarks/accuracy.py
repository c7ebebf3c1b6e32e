"""Compare the ensemble's test F1 with the peer libraries', with 95% bootstrap intervals.

A candidate is a peer's name, `default`, or ensemble options such as `fine_tune=2,refit=false`.
The peers are fitted on the training rows only, as is `refit=false`. A `difference` is a
candidate's metric minus the first candidate's, on the same resamples.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import hdlflow
from benchmarks.corpora import (
    CORPUS_DIRECTORY,
    get_corpus_options,
    load_corpus,
    split_dataset,
    write_corpus_variant,
)
from benchmarks.peer_models import PEERS
from benchmarks.peers import run_peer
from hdlflow.corpus.splits import TEST
from hdlflow.metrics.bootstrap import INTERVAL_QUANTILES, iter_resampled_counts
from hdlflow.metrics.classification import (
    build_count_matrices,
    build_hierarchical_count_matrices,
    to_sparse_mask,
)
from hdlflow.metrics.report import get_labeled_levels
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.console import configure_framework_logging
from hdlflow.taxonomy.hierarchy import Taxonomy

DEFAULT_CANDIDATE = "default"
MAX_REPORTED_LEVELS = 3


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, required=True, type=CORPUS_DIRECTORY)
@click.option("--peers", "peer_python", required=True, help="The peers' Python interpreter.")
@click.option(
    "--candidate", "candidates", multiple=True, default=["refit=false", DEFAULT_CANDIDATE, *PEERS]
)
@click.option(
    "--cache-directory",
    type=click.Path(path_type=Path),
    help="Where to store the predictions, so that a later run reuses them.",
)
@click.option("--fraction", type=click.FloatRange(0, 1), help="Sample each corpus.")
@click.option(
    "--extra",
    "extra_file",
    help="A file in each corpus with more training rows, such as coarse.parquet.",
)
def main(
    corpora: list[Path],
    peer_python: str,
    candidates: list[str],
    cache_directory: Path | None,
    fraction: float | None,
    extra_file: str | None,
) -> None:
    """Print one JSON line for each corpus and candidate."""
    configure_framework_logging()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        cache = CheckpointStore(cache_directory or directory)
        for corpus in corpora:
            if fraction or extra_file:
                corpus = write_corpus_variant(
                    corpus, directory, extra_file=extra_file, fraction=fraction
                )
            _compare_candidates(corpus, candidates, peer_python, cache)


def _compare_candidates(
    corpus: Path, candidates: list[str], peer_python: str, cache: CheckpointStore
) -> None:
    dataset = load_corpus(corpus)
    data, test = split_dataset(dataset)
    cache = cache.create_child(f"accuracy {dataset.digest}")

    def predict_test_rows(candidate: str) -> Arrays:
        if candidate in PEERS:
            return {"y_pred": run_peer(candidate, peer_python, data, test).y_pred}
        return _run_ensemble(candidate, corpus)

    baseline = None
    for candidate in candidates:
        arrays = cache.get_or_compute(candidate, partial(predict_test_rows, candidate))
        metrics = _resample_metrics(dataset.taxonomy, test.y_true, arrays.pop("y_pred"))
        baseline = baseline or metrics
        result = {"corpus": corpus.name, "candidate": candidate}
        result |= {key: f"{value:.4f}" for key, value in arrays.items()}
        result |= {key: _format_interval(values) for key, values in metrics.items()}
        for key in ("all_macro_f1", "all_micro_f1"):
            result[f"{key}_difference"] = _format_interval(metrics[key] - baseline[key])
        print(json.dumps(result), flush=True)


def _run_ensemble(candidate: str, corpus: Path) -> Arrays:
    """Train an ensemble with the options in `candidate`, and return its test predictions."""
    options: dict[str, Any] = get_corpus_options(corpus)
    if candidate != DEFAULT_CANDIDATE:
        options |= dict(pair.split("=") for pair in candidate.split(","))
    result = hdlflow.train_ensemble(**options, promote=False)
    y_pred = result.classifier.provenance.predictions[TEST].y_pred.toarray()
    return {"y_pred": y_pred, "validation_objective": result.metrics["objective"]}


def _resample_metrics(
    taxonomy: Taxonomy, y_true: np.ndarray, y_pred: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each metric as an array of shape `(1 + n_resamples,)`, the original sample first."""
    matrices = build_count_matrices(to_sparse_mask(y_true), to_sparse_mask(y_pred))
    samples = list(iter_resampled_counts(matrices))
    levels = get_labeled_levels(taxonomy, y_true)[:MAX_REPORTED_LEVELS]
    level_samples = {
        level: [counts.select_nodes(taxonomy.get_level_nodes(level)) for counts in samples]
        for level in levels
    }
    depth = levels[-1]
    hierarchical_samples = iter_resampled_counts(
        build_hierarchical_count_matrices(taxonomy, y_true, y_pred, depth)
    )
    metrics = {
        f"l{level}_macro_f1": [counts.macro_f1 for counts in level_samples[level]]
        for level in levels
    }
    metrics |= {
        f"l{depth}_micro_f1": [counts.sum_nodes().macro_f1 for counts in level_samples[depth]],
        f"l{depth}_hier_f1": [counts.macro_f1 for counts in hierarchical_samples],
        f"l{depth}_f1_of_macros": [counts.f1_of_macros for counts in level_samples[depth]],
        "all_macro_f1": [counts.macro_f1 for counts in samples],
        "all_micro_f1": [counts.sum_nodes().macro_f1 for counts in samples],
    }
    return {key: np.array(values) for key, values in metrics.items()}


def _format_interval(values: np.ndarray) -> str:
    """Format `values[0]` with the interval of the resamples `values[1:]`, centered on it.

    Resampling drops rare nodes, which biases a macro average upward, so only the spread is used.
    """
    estimate, resamples = values[0], values[1:]
    low, high = np.quantile(resamples - resamples.mean() + estimate, INTERVAL_QUANTILES)
    return f"{estimate:.3f} ({low:.3f} to {high:.3f})"


if __name__ == "__main__":
    main()
