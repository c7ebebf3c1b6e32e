"""Start MLflow runs, log to them, and read their results."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import mlflow
import pandas as pd
from mlflow import MlflowClient
from mlflow.data.dataset_source_registry import resolve_dataset_source
from mlflow.data.meta_dataset import MetaDataset

from hdlflow.errors import InputError
from hdlflow.io.storage import read_arrays
from hdlflow.io.table_writers import write_table
from hdlflow.metrics.report import EvaluationReport
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.thresholding.rule import ThresholdRule
from hdlflow.tracking.liveness import close_abandoned_runs, keep_alive, send_heartbeat
from hdlflow.tracking.store import STORE_ERRORS, open_existing_store, open_store
from hdlflow.validation import format_option_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MODEL_TAG = "hdlflow.model"
_SCORED_SPLIT_TAG = "hdlflow.scored"
_STEP_TAG = "hdlflow.step"
_PREDICTIONS_FILE = "answers.npz"
_STEP_RESULT_FILE = "step.json"
# PostgreSQL rejects a longer run name.
_MAX_NAME_LENGTH = 250
# MLflow generates names such as bold-fox-12, and does not record whether `--run-name` replaced one.
_GENERATED_NAME_NOUNS = (
    "ant|ape|asp|auk|bass|bat|bear|bee|bird|boar|bug|calf|carp|cat|chimp|cod|colt|conch|cow|crab|"
    "crane|croc|crow|cub|deer|doe|dog|dolphin|donkey|dove|duck|eel|elk|fawn|finch|fish|flea|fly|"
    "foal|fowl|fox|frog|gnat|gnu|goat|goose|grouse|grub|gull|hare|hawk|hen|hog|horse|hound|jay|"
    "kit|kite|koi|lamb|lark|loon|lynx|mare|midge|mink|mole|moose|moth|mouse|mule|newt|owl|ox|"
    "panda|penguin|perch|pig|pug|quail|ram|rat|ray|robin|roo|rook|seal|shad|shark|sheep|shoat|"
    "shrew|shrike|shrimp|skink|skunk|sloth|slug|smelt|snail|snake|snipe|sow|sponge|squid|squirrel|"
    "stag|steed|stoat|stork|swan|tern|toad|trout|turtle|vole|wasp|whale|wolf|worm|wren|yak|zebra"
)


@dataclass(frozen=True)
class Run:
    """An active MLflow run."""

    id: str
    experiment_id: str

    @property
    def ui_path(self) -> str:
        """The run's URL, relative to the root of the MLflow UI."""
        return f"#/experiments/{self.experiment_id}/runs/{self.id}"

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log the parameters that `mlflow run` has not: MLflow rejects a reformatted value."""
        logged = mlflow.get_run(self.id).data.params
        new = {key: format_option_value(params[key]) for key in params if key not in logged}
        mlflow.log_params(new, run_id=self.id)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log metrics in one batch."""
        mlflow.log_metrics(dict(metrics), run_id=self.id)

    def set_tag(self, key: str, value: str) -> None:
        """Set a tag on the run."""
        MlflowClient().set_tag(self.id, key, value)

    def log_table(self, table: pd.DataFrame, path: str) -> None:
        """Log a CSV artifact, rounded to four decimals. The UI shows it as a table."""
        with TemporaryDirectory() as directory:
            write_table(table.round(4), Path(directory, path))
            mlflow.log_artifacts(directory, run_id=self.id)

    def log_json(self, content: dict[str, Any], path: str) -> None:
        """Log a JSON artifact."""
        mlflow.log_dict(content, path, run_id=self.id)

    def log_text(self, text: str, path: str) -> None:
        """Log a text artifact."""
        mlflow.log_text(text, path, run_id=self.id)

    def log_figure(self, figure: Figure, path: str) -> None:
        """Log a Matplotlib figure as an image."""
        MlflowClient().log_figure(self.id, figure, path)

    def log_predictions(self, split: str, predictions: StoredPredictions) -> None:
        """Log the predictions of an evaluation, which `read_scored_run` reads."""
        with TemporaryDirectory() as directory:
            predictions.save(Path(directory, _PREDICTIONS_FILE))
            mlflow.log_artifacts(directory, split, run_id=self.id)
        self.set_tag(_SCORED_SPLIT_TAG, split)

    def log_report(self, split: str, report: EvaluationReport, rule: ThresholdRule) -> None:
        """Log the tables and plots of one split, unless it has no labels."""
        if not report.levels:
            return
        # One tag lets users compare runs without searching a hundred metrics.
        level_nodes = map(report.taxonomy.get_level_nodes, report.levels)
        macro_f1 = [report.counts.select_nodes(nodes).macro_f1 for nodes in level_nodes]
        self.set_tag(f"{split}_macro_f1", " / ".join(f"{f1:.3f}" for f1 in macro_f1))
        self.log_table(report.build_node_table(), f"{split}/nodes.csv")
        self.log_table(report.build_support_table(), f"{split}/f1_by_frequency.csv")
        self.log_table(report.build_confusion_table(), f"{split}/confusions.csv")
        self.log_plots(split, report, rule)

    def log_plots(self, split: str, report: EvaluationReport, rule: ThresholdRule) -> None:
        """Log a split's plots as top-level artifacts: the UI's comparison page shows no others."""
        from hdlflow.reporting import plots

        self.log_figure(plots.plot_f1_by_support(report), f"{split}_f1_against_support.png")
        self.log_figure(plots.plot_threshold_curves(report, rule), f"{split}_threshold_curves.png")
        self.log_figure(plots.plot_reliability(report), f"{split}_reliability.png")

    def link_model(self, uri: str) -> None:
        """Record the model that the run trained or evaluated."""
        self.set_tag(_MODEL_TAG, uri)

    def log_dataset(self, name: str, digest: str, source: str, context: str) -> None:
        """Log a data set as an input of the run, without its contents."""
        # MLflow warns that two of its own source classes both accept a local path.
        with warnings.catch_warnings(action="ignore"):
            origin = resolve_dataset_source(source)
        mlflow.log_input(MetaDataset(origin, name, digest), context)  # type: ignore[abstract]

    def log_child_run(
        self, name: str, params: Mapping[str, Any], metrics: Mapping[str, float]
    ) -> None:
        """Log a finished run that the UI nests under this one."""
        with mlflow.start_run(experiment_id=self.experiment_id, run_name=name, nested=True):
            mlflow.log_params({key: format_option_value(value) for key, value in params.items()})
            mlflow.log_metrics(dict(metrics))


@contextmanager
def start_run(name: str, params: Mapping[str, Any]) -> Iterator[Run]:
    """Attach to the run that `mlflow run` created, or start one, nested in any active run."""
    is_launched = "MLFLOW_RUN_ID" in os.environ
    with open_store("log the run"):
        active = mlflow.start_run(nested=mlflow.active_run() is not None)
        client, run = MlflowClient(), Run(active.info.run_id, active.info.experiment_id)
        with keep_alive(client, run.id), _end_run_on_exit():
            send_heartbeat(client, run.id)
            close_abandoned_runs(client, active, include_launches=False)
            if not is_launched or _is_generated_name(active.info.run_name):
                client.update_run(run.id, name=name[:_MAX_NAME_LENGTH])
            run.log_params(params)
            yield run
            # A concurrent launch has sent its first heartbeat by now.
            close_abandoned_runs(client, active, include_launches=True)


def read_scored_run(run_id: str) -> tuple[str, dict[str, StoredPredictions]]:
    """Return the model URI of a training or evaluation run, and its logged predictions by split."""
    with open_existing_store(f"run {run_id}"), TemporaryDirectory() as directory:
        run = mlflow.get_run(run_id)
        if _MODEL_TAG not in run.data.tags:
            raise InputError(
                f"Run {run_id} ({run.info.run_name}, {run.info.status}) scored no stored model. "
                "Pass the id of a finished training or evaluation run."
            )
        predictions = {}
        if split := run.data.tags.get(_SCORED_SPLIT_TAG):
            path = download_run_artifact(run, f"{split}/{_PREDICTIONS_FILE}", directory)
            if path is None or read_arrays(path) is None:
                raise InputError(
                    f"The predictions of run {run_id} are missing or corrupt. Run evaluate again."
                )
            predictions[split] = StoredPredictions.load(path)
    return run.data.tags[_MODEL_TAG], predictions


def download_run_artifact(run: mlflow.entities.Run, path: str, directory: str) -> Path | None:
    """Download a file of `run` to `directory`, or return None if it is absent. Outages raise."""
    # MlflowClient caches a run's location for the whole process, even after the store has moved.
    uri = f"{run.info.artifact_uri}/{path}"
    parent_uri, _, name = uri.rpartition("/")
    if name not in [Path(file.path).name for file in mlflow.artifacts.list_artifacts(parent_uri)]:
        return None
    return Path(mlflow.artifacts.download_artifacts(uri, dst_path=directory))


def find_step_result(key: str) -> dict[str, Any] | None:
    """Return the result saved under `key` in the active run's experiment, if it is intact."""
    active = mlflow.active_run()
    assert active is not None
    query = f"tags.`{_STEP_TAG}` = '{key}'"
    for run in MlflowClient().search_runs([active.info.experiment_id], query, max_results=1):
        with TemporaryDirectory() as directory, suppress(ValueError):
            path = download_run_artifact(run, _STEP_RESULT_FILE, directory)
            return json.loads(path.read_bytes()) if path else None
    return None


def save_step_result(key: str, run_id: str, result: dict[str, Any]) -> None:
    """Mark a run as the finished step `key` of a longer job, so that the job can resume."""
    MlflowClient().log_dict(run_id, result, _STEP_RESULT_FILE)
    MlflowClient().set_tag(run_id, _STEP_TAG, key)


@contextmanager
def _end_run_on_exit() -> Iterator[None]:
    """End the active run. If that fails after an error, the original error is raised."""
    try:
        yield
    except BaseException as error:
        with suppress(*STORE_ERRORS):
            mlflow.end_run("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    mlflow.end_run()


def _is_generated_name(name: str | None) -> bool:
    return not name or bool(re.fullmatch(rf"[a-z]+-({_GENERATED_NAME_NOUNS})-\d+", name))
