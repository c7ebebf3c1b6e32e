"""Measure speed relative to baseline libraries, as ratios within one run. Use an idle machine."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import click
import numpy as np
import pandas as pd
from huggingface_hub import hf_hub_download

import hdlflow
from benchmarks import dense
from benchmarks.corpora import (
    CORPUS_DIRECTORY,
    get_corpus_options,
    load_corpus,
    read_raw_documents,
    split_dataset,
    write_corpus_variant,
)
from benchmarks.measure import (
    Measurement,
    ResourceUsage,
    build_environment,
    measure_command,
    measure_seconds,
)
from benchmarks.peers import run_peer
from hdlflow.commands.train import TrainingResult
from hdlflow.corpus.splits import TEST
from hdlflow.estimators.search import ThresholdSearch
from hdlflow.estimators.svm import SvmClassifier
from hdlflow.estimators.tuning import TrainingData
from hdlflow.inference.classifier import Classifier
from hdlflow.metrics.report import EvaluationReport
from hdlflow.models.base import LabeledTexts
from hdlflow.options import DEFAULT_ENCODER
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS
from hdlflow.runtime.console import configure_framework_logging

PAPER_TEST_ROW_COUNT = 83_445
TRIAL_COUNT = 1000
STREAM_ROW_COUNTS = (20_000, 100_000)
FLOAT32_ENCODER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "onnx/model.onnx",
)
PARTS = ("svm", "search", "stream", "encoding", "quantization", "training", "flat")


@click.command(help=__doc__)
@click.argument("corpus", type=CORPUS_DIRECTORY)
@click.option("--peers", "peer_python", required=True, help="The peers' Python interpreter.")
@click.option("--part", "parts", multiple=True, default=PARTS, type=click.Choice(PARTS))
@click.option(
    "--documents",
    "document_count",
    type=int,
    help="Use a synthetic corpus of this size. Only its timings are valid.",
)
@click.option("--c", type=float, help="Fit the SVMs with this C, and skip the search for C.")
def main(
    corpus: Path, peer_python: str, parts: list[str], document_count: int | None, c: float | None
) -> None:
    """Print one JSON line for each measurement."""
    configure_framework_logging()
    with tempfile.TemporaryDirectory() as directory:
        if document_count:
            corpus = write_corpus_variant(corpus, Path(directory), document_count=document_count)
        for name, value, baseline in _measure_parts(corpus, parts, peer_python, c):
            result = {"name": name, "value": round(value, 3)}
            if baseline:
                result |= {"baseline": round(baseline, 3), "ratio": round(value / baseline, 2)}
            print(json.dumps(result), flush=True)


def _measure_parts(
    corpus: Path, parts: list[str], peer_python: str, c: float | None
) -> Iterator[Measurement]:
    data, test = split_dataset(load_corpus(corpus))
    raw_test = read_raw_documents(corpus).query("split == 'test'")
    train_svm = cache(lambda: hdlflow.train_svm(**get_corpus_options(corpus), c=c, promote=False))
    benchmarks: dict[str, Callable[[], Iterator[Measurement]]] = {
        "svm": lambda: _measure_svm(train_svm(), data, test, raw_test, peer_python, c is None),
        "search": lambda: _measure_threshold_search(train_svm().classifier, test),
        "stream": lambda: _measure_streaming(train_svm().model.uri, raw_test),
        "encoding": lambda: dense.measure_encoding(data.train),
        "quantization": lambda: _measure_quantization(corpus),
        "training": lambda: dense.measure_training(data),
        "flat": lambda: dense.measure_flat_svms(data, test),
    }
    for part in parts:
        yield from benchmarks[part]()


def _measure_svm_fit(data: TrainingData, c: float | None) -> float:
    """Time the features, the SVMs and the threshold sweep, without Optuna's threshold trials."""
    return measure_seconds(lambda: SvmClassifier(c=c)._fit_model(data, NO_CHECKPOINTS))


def _measure_svm(
    result: TrainingResult,
    data: TrainingData,
    test: LabeledTexts,
    raw_test: pd.DataFrame,
    peer_python: str,
    search_c: bool,
) -> Iterator[Measurement]:
    """Compare the default SVMs with PECOS. Each baseline is the better of its two variants."""
    peers = [run_peer(name, peer_python, data, test) for name in ("pecos", "pecos_native_tfidf")]
    fit_seconds = _measure_svm_fit(data, float(result.params["best_c"]))
    peer_fit_seconds = min(peer.seconds["fit"] for peer in peers)
    yield Measurement("SVM fit, seconds, vs. PECOS", fit_seconds, peer_fit_seconds)
    if search_c:
        search_seconds = _measure_svm_fit(data, c=None)
        yield Measurement("C search, seconds, vs. one fit", search_seconds, fit_seconds)

    result.classifier.predict(raw_test)  # Warm-up.
    throughput = len(raw_test) / measure_seconds(lambda: result.classifier.predict(raw_test))
    peer_throughput = len(test) / min(peer.seconds["test"] for peer in peers)
    yield Measurement("prediction, documents/s, vs. PECOS", throughput, peer_throughput)

    support = data.train.y_true.sum(axis=0)
    reports = [
        EvaluationReport(data.taxonomy, test.y_true, peer.y_pred, peer.y_pred, support)
        for peer in peers
    ]
    peer_metrics = [report.compute_f1_metrics(TEST) for report in reports]
    for level in reports[0].levels:
        key = f"{TEST}/l{level}_macro_f1"
        peer_f1 = max(metrics[key] for metrics in peer_metrics)
        yield Measurement(f"{key}, vs. PECOS", result.metrics[key], peer_f1)


def _measure_threshold_search(classifier: Classifier, test: LabeledTexts) -> Iterator[Measurement]:
    """Time the metrics and the search on the test rows, repeated to the paper's test size."""
    taxonomy, rule = classifier.taxonomy, classifier.rule
    rows = np.arange(PAPER_TEST_ROW_COUNT) % len(test)
    y_true = test.y_true[rows]
    scores = classifier.predict_scores(test.texts)[rows]
    report = EvaluationReport(taxonomy, y_true, scores, rule.apply(scores), classifier.support)
    seconds = measure_seconds(report.compute_metrics)
    yield Measurement(f"all metrics of {len(rows):,} rows, seconds", seconds)
    seconds = measure_seconds(
        lambda: ThresholdSearch(replace(rule, node_scales=None), y_true, scores).optimize(
            TRIAL_COUNT, 0
        )
    )
    yield Measurement(f"{TRIAL_COUNT:,} threshold trials on {len(rows):,} rows, seconds", seconds)


def _measure_quantization(corpus: Path) -> Iterator[Measurement]:
    """Compare the shared-encoder model's F1 on the 8-bit and the float32 graph of its encoder."""

    def train_with_encoder(encoder: str) -> dict[str, float]:
        options = get_corpus_options(corpus)
        return hdlflow.train_hdltex(**options, encoder=encoder, promote=False).metrics

    quantized_metrics = train_with_encoder(DEFAULT_ENCODER)
    with tempfile.TemporaryDirectory() as float32_encoder:
        for name in FLOAT32_ENCODER_FILES:
            hf_hub_download(DEFAULT_ENCODER, name, local_dir=float32_encoder)
        float32_metrics = train_with_encoder(float32_encoder)
    for key in ("test/all_macro_f1", "test/all_micro_f1"):
        yield Measurement(f"{key}, 8-bit vs. float32", quantized_metrics[key], float32_metrics[key])


def _measure_streaming(model_uri: str, documents: pd.DataFrame) -> Iterator[Measurement]:
    """Measure `hdlflow predict` at two input sizes, and the command line's start-up time."""
    environment = build_environment()

    def measure_prediction(row_count: int) -> ResourceUsage:
        with tempfile.TemporaryDirectory() as directory:
            sample = documents.sample(row_count, replace=True, random_state=0)
            sample.to_csv(f"{directory}/input.csv", index=False)
            paths = [f"--data={directory}/input.csv", f"--out={directory}/output.csv"]
            command = ["hdlflow", "predict", f"--model={model_uri}", *paths]
            return measure_command(command, Path.cwd(), environment)

    small_count, large_count = STREAM_ROW_COUNTS
    small, large = map(measure_prediction, STREAM_ROW_COUNTS)
    name = f"hdlflow predict, GB, {large_count:,} vs. {small_count:,} rows"
    yield Measurement(name, large.gigabytes, small.gigabytes)
    yield Measurement("hdlflow predict, rows/s", large_count / large.seconds)
    command = ["hdlflow", "--help"]
    seconds = measure_seconds(lambda: subprocess.check_output(command, env=environment))
    yield Measurement("hdlflow --help, seconds", seconds)


if __name__ == "__main__":
    main()
