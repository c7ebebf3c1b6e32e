"""Measure prediction latency and throughput in Python, the command line and REST, and of PECOS."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import click
import mlflow
import pandas as pd
import requests

import hdlflow
from benchmarks.corpora import CORPUS_DIRECTORY, load_corpus, read_raw_documents, split_dataset
from benchmarks.measure import (
    build_environment,
    measure_command,
    measure_seconds,
    run_server,
    serve_model,
)
from benchmarks.peers import run_peer
from hdlflow.corpus.preprocessing import get_text_columns

LATENCY_SAMPLE_SIZE = 100
# MLflow's scoring server has a request timeout of one minute.
BATCH_SIZE = 2000


@click.command(help=__doc__)
@click.argument("corpus", type=CORPUS_DIRECTORY)
@click.argument("models", nargs=-1, required=True)
@click.option("--pecos", "pecos_python", help="A Python interpreter that has libpecos.")
def main(corpus: Path, models: list[str], pecos_python: str | None) -> None:
    """Print one JSON line each for PECOS, a no-op model and every model in `models`."""
    test_documents = read_raw_documents(corpus).query("split == 'test'")
    documents = test_documents[get_text_columns(test_documents.columns)].fillna("")[:BATCH_SIZE]
    if pecos_python:
        print(json.dumps(_measure_pecos(corpus, pecos_python)), flush=True)
    print(json.dumps(_measure_noop_model(documents)), flush=True)
    for model_uri in models:
        result = {
            "model": model_uri,
            "python": _measure_function(hdlflow.load(model_uri).predict, documents),
            "rest": _measure_rest(model_uri, documents),
            "review_latency_ms": _measure_review_latency(model_uri, documents),
            "command": _measure_predict_command(model_uri, documents),
        }
        print(json.dumps(result), flush=True)


def _format_timings(latency: float, document_count: int, batch_seconds: float) -> dict[str, float]:
    return {
        "latency_ms": round(1000 * latency, 1),
        "documents_per_second": round(document_count / batch_seconds),
    }


def _measure_function(
    predict: Callable[[pd.DataFrame], object], documents: pd.DataFrame
) -> dict[str, float]:
    """Return the median latency for one document, and the throughput for all of them."""
    rows = range(min(len(documents), LATENCY_SAMPLE_SIZE))
    latency = median(measure_seconds(partial(predict, documents[row : row + 1])) for row in rows)
    return _format_timings(latency, len(documents), measure_seconds(partial(predict, documents)))


def _measure_rest(model_uri: str, documents: pd.DataFrame) -> dict[str, float]:
    with serve_model(model_uri, Path.cwd(), build_environment()) as url, requests.Session() as http:

        def post_documents(batch: pd.DataFrame) -> None:
            body = {"dataframe_records": batch.to_dict("records")}
            http.post(url, json=body, timeout=600).raise_for_status()

        return _measure_function(post_documents, documents)


def _measure_review_latency(model_uri: str, documents: pd.DataFrame) -> float:
    """Return the review page's median response time for a pasted text, in milliseconds."""
    command = ["hdlflow", "review", f"--model={model_uri}", "--browser=no"]
    with run_server(command, "/api/about", Path.cwd(), build_environment()) as base_url:

        def post_text(text: str) -> None:
            body = {"abstract": text}
            requests.post(f"{base_url}/api/text", json=body, timeout=60).raise_for_status()

        texts = documents[:LATENCY_SAMPLE_SIZE].agg(" ".join, axis=1)
        return round(1000 * median(measure_seconds(partial(post_text, text)) for text in texts), 1)


def _measure_predict_command(model_uri: str, documents: pd.DataFrame) -> dict[str, float]:
    """Time `hdlflow predict`, including start-up."""

    def measure_batch(batch: pd.DataFrame) -> float:
        with tempfile.TemporaryDirectory() as directory:
            batch.to_parquet(f"{directory}/input.parquet")
            paths = [f"--data={directory}/input.parquet", f"--out={directory}/output.csv"]
            command = ["hdlflow", "predict", f"--model={model_uri}", *paths]
            return measure_command(command, Path.cwd(), build_environment()).seconds

    return _format_timings(measure_batch(documents[:1]), len(documents), measure_batch(documents))


def _measure_noop_model(documents: pd.DataFrame) -> dict[str, object]:
    script = str(Path(__file__).with_name("noop_model.py"))
    with tempfile.TemporaryDirectory() as directory:
        mlflow.pyfunc.save_model(directory, python_model=script, pip_requirements=["mlflow"])
        return {"model": "no-op", "rest": _measure_rest(directory, documents)}


def _measure_pecos(corpus: Path, pecos_python: str) -> dict[str, object]:
    data, test = split_dataset(load_corpus(corpus))
    seconds = run_peer("pecos", pecos_python, data, test).seconds
    return {
        "model": "PECOS",
        "fit_seconds": round(seconds["fit"], 1),
        "python": _format_timings(seconds["latency"], len(test), seconds["test"]),
    }


if __name__ == "__main__":
    main()
