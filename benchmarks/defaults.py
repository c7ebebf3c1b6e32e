"""Train through `mlflow run` with a cold cache, and report time, memory and test F1."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from mlflow import MlflowClient

from benchmarks.corpora import CORPUS_DIRECTORY, get_corpus_options, read_raw_documents
from benchmarks.measure import build_environment, measure_command

PROJECT_DIRECTORY = Path(__file__).parents[1]
# The entry point and parameters of each method.
METHODS = {
    "ensemble": ("train_ensemble", {}),
    "shared": ("train_hdltex", {}),
    "cnn": ("train_hdltex", {"architecture": "cnn,cnn,cnn"}),
    "cascade": ("train_svm", {}),
    "hierarchical": ("train_svm", {"structure": "hierarchical"}),
    "flat": ("train_svm", {"structure": "flat"}),
}
REPORTED_METRIC_SUFFIXES = ("_macro_f1", "_micro_f1", "_hier_f1", "evaluations_saved")


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, required=True, type=CORPUS_DIRECTORY)
@click.option("--method", "methods", multiple=True, type=click.Choice(METHODS), default=["shared"])
@click.option(
    "--scorer",
    type=click.Path(exists=True),
    help="An independent scoring script to check the metrics against, such as tools/score.py.",
)
@click.option("--warm", is_flag=True, help="Use the existing caches. Only F1 is then comparable.")
@click.option(
    "--output-directory",
    type=click.Path(path_type=Path),
    help="Where to create the MLflow store. Default: a temporary directory.",
)
def main(
    corpora: list[Path],
    methods: list[str],
    scorer: str | None,
    warm: bool,
    output_directory: Path | None,
) -> None:
    """Print one JSON line for each corpus and method."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (output_directory or Path(temporary_directory)).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        for corpus in corpora:
            for method in methods:
                result = _measure_training(corpus, method, directory, scorer, warm)
                print(json.dumps(result), flush=True)


def _measure_training(
    corpus: Path, method: str, directory: Path, scorer: str | None, warm: bool
) -> dict[str, object]:
    entry_point, method_params = METHODS[method]
    model_name = f"{corpus.name}-{method}"
    params = get_corpus_options(corpus) | method_params | {"name": model_name}
    command = ["mlflow", "run", str(PROJECT_DIRECTORY), "-e", entry_point, "--env-manager=local"]
    command += [f"-P{key}={value}" for key, value in params.items()]
    with tempfile.TemporaryDirectory() as empty_cache:
        cache_variables = {} if warm else {"HDLFLOW_CACHE": empty_cache, "HF_HOME": empty_cache}
        usage = measure_command(command, directory, build_environment(**cache_variables))

    store_uri = f"sqlite:///{directory / 'mlflow.db'}"
    client = MlflowClient(tracking_uri=store_uri, registry_uri=store_uri)
    versions = client.search_model_versions(f"name='{model_name}'")
    latest = max(versions, key=lambda version: int(version.version))
    metrics = client.get_run(str(latest.run_id)).data.metrics
    result: dict[str, object] = {
        "corpus": corpus.name,
        "method": method,
        "seconds": round(usage.seconds),
        "gigabytes": round(usage.gigabytes, 1),
    }
    for key, value in sorted(metrics.items()):
        if key.startswith("test/") and key.endswith(REPORTED_METRIC_SUFFIXES):
            result[key.removeprefix("test/")] = round(value, 3)
    if scorer:
        expected = _run_scorer(scorer, corpus, f"models:/{model_name}/{latest.version}", directory)
        result["max_difference_from_scorer"] = max(
            abs(metrics[f"test/{key}"] - value) for key, value in expected.items()
        )
    return result


def _run_scorer(scorer: str, corpus: Path, model_uri: str, directory: Path) -> dict[str, float]:
    """Return the scorer's metrics for the output of `hdlflow predict` on the raw test rows."""
    test_path = directory / "test.parquet"
    predictions_path = directory / "predictions.jsonl"
    read_raw_documents(corpus).query("split == 'test'").to_parquet(test_path)
    options = [f"--model={model_uri}", f"--data={test_path}", f"--out={predictions_path}"]
    measure_command(["hdlflow", "predict", *options], directory, build_environment())
    scorer_arguments = [corpus / "taxonomy.csv", test_path, predictions_path]
    return json.loads(subprocess.check_output([sys.executable, scorer, *scorer_arguments]))


if __name__ == "__main__":
    main()
