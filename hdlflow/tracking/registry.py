"""Register classifiers as self-contained pyfunc models, and retrieve them."""

import io
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import pandas as pd
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, DataType

from hdlflow.corpus.documents import COLUMN_SPECS
from hdlflow.corpus.preprocessing import EXAMPLE_SPARSE_FEATURES, SPARSE_FEATURES, Preprocessor
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.io.columns import normalize_column_name
from hdlflow.io.table_writers import write_table
from hdlflow.runtime.console import override_environment
from hdlflow.tracking.aliases import CHAMPION_ALIAS
from hdlflow.tracking.pyfunc import SECOND_UNNAMED_COLUMN, get_text_fields
from hdlflow.tracking.request_limits import UNNAMED_COLUMN
from hdlflow.tracking.store import open_existing_store, translate_store_errors

# The packages that every model needs. MLflow brings pydantic and click.
REQUIREMENTS = (
    *("mlflow", "numpy", "pandas", "pyarrow", "scipy"),
    *("joblib", "platformdirs", "py3langid", "tqdm"),
)
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_DESCRIPTION_LENGTH = 5000
_SUBPROCESS_TIMEOUT_SECONDS = 900
_VERSION_URI_PATTERN = re.compile(
    r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[^/@]+)|/(?P<version>[0-9]+)"
    r"|/(?P<stage>(?i:latest|staging|production|archived|none)))"
)
# Stored with each model. A process has one `hdlflow` package. An installed one is used, since it
# keeps the behaviour of stored models. One that another model carries must have the same files.
_MODEL_SCRIPT = """\
import hashlib
import sys
from pathlib import Path

from mlflow.models import set_model

import hdlflow

package = Path(__file__).with_name("code").resolve() / "hdlflow"
digest = hashlib.sha256()
for path in sorted(package.rglob("*")):
    if path.is_file() and path.suffix != ".pyc":
        digest.update(path.relative_to(package).as_posix().encode() + path.read_bytes())

imported_package = Path(hdlflow.__file__).parent.resolve()
if imported_package == package:
    vars(hdlflow).setdefault("_model_code_digest", digest.digest())
else:
    # MLflow has prepended this directory, which would shadow the imported package in subprocesses.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package.parent]

has_other_code = getattr(hdlflow, "_model_code_digest", digest.digest()) != digest.digest()
if has_other_code or not hasattr(hdlflow, "PyfuncModel"):
    raise RuntimeError(
        f"This process has imported a different hdlflow ({hdlflow.__version__}, in "
        f"{imported_package}), which could change this model's predictions. Load the model in a "
        "new process, or install the latest hdlflow and import it before loading any model"
    )
set_model(hdlflow.PyfuncModel())
"""
_PREDICT_SCRIPT = """\
import json, sys
import mlflow.pyfunc, pandas

predictions = mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame(json.load(sys.stdin)))
with open(sys.argv[2], "w") as file:
    json.dump(predictions.to_dict("records"), file)
"""
_TEXT_EXAMPLE = {
    "id": ["example"],
    "title": ["Interest rates and inflation"],
    "abstract": ["We study how central banks change interest rates when prices rise."],
}
_SPARSE_EXAMPLE = {"id": ["example"], SPARSE_FEATURES: [EXAMPLE_SPARSE_FEATURES]}
# `spark_udf` reads every listed column, even an optional one, so those of `evidence` are omitted.
_OUTPUT_SCHEMA = Schema(
    [
        ColSpec(DataType.string, "id"),
        ColSpec(Array(DataType.string), "labels"),
        ColSpec(Array(DataType.string), "names"),
        ColSpec(Array(DataType.double), "scores"),
        ColSpec(DataType.string, "flag"),
    ]
)
# A parameter must have a default of its own type, so 0 means unset.
_PARAM_SCHEMA = ParamSchema(
    [
        *(ParamSpec(name, DataType.double, 0.0) for name in ("precision", "threshold")),
        *(ParamSpec(name, DataType.long, 0) for name in ("top_k", "min_labels", "max_labels")),
        ParamSpec("evidence", DataType.boolean, False),
        ParamSpec("withhold", DataType.boolean, True),
        ParamSpec("exclude", DataType.string, [], shape=(-1,)),
    ]
)


@dataclass(frozen=True)
class ModelVersion:
    """One version of a registered model."""

    name: str
    version: int

    @property
    def uri(self) -> str:
        """The models:/ URI of this version."""
        return f"models:/{self.name}/{self.version}"


def register_model(
    classifier: Classifier, name: str, card: str, tags: Mapping[str, str]
) -> ModelVersion:
    """Log the classifier in the active run, and register it once all its files are stored."""
    packages = sorted({*REQUIREMENTS, *classifier.model.capabilities.requirements})
    reads_text = classifier.preprocessor.reads_text
    with (
        TemporaryDirectory() as directory,
        # MLflow would copy a uv.lock from the working directory, and restore environments from it.
        override_environment(MLFLOW_UV_AUTO_DETECT="false", MLFLOW_LOG_UV_FILES="false"),
        ExitStack() as stack,
    ):
        # To validate the input example, MLflow prepends a temporary directory to sys.path.
        stack.callback(setattr, sys, "path", sys.path)
        artifact, code = Path(directory, "classifier"), Path(directory, "code", "hdlflow")
        script = Path(directory, "pyfunc.py")
        classifier.save(artifact)
        write_table(classifier.taxonomy.to_frame(), artifact / "taxonomy.csv")
        (artifact / "card.md").write_text(card, encoding="utf-8")
        script.write_text(_MODEL_SCRIPT)
        ignore = shutil.ignore_patterns("__pycache__", "*.jsonl")
        shutil.copytree(_PACKAGE_DIRECTORY, code, ignore=ignore)
        model_info = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(script),
            artifacts={"classifier": str(artifact)},
            code_paths=[str(code)],
            signature=_build_signature(classifier.preprocessor),
            input_example=pd.DataFrame(_TEXT_EXAMPLE if reads_text else _SPARSE_EXAMPLE),
            pip_requirements=[f"{package}=={metadata.version(package)}" for package in packages],
        )
    _remove_local_paths(model_info.model_uri)
    # MLflow prints its confirmations directly, so no log level hides them.
    with redirect_stderr(io.StringIO()):
        version = mlflow.register_model(model_info.model_uri, name, tags=dict(tags)).version
    MlflowClient().update_model_version(name, version, card[:_MAX_DESCRIPTION_LENGTH])
    return ModelVersion(name, int(version))


def set_version_tags(model: ModelVersion, tags: Mapping[str, str]) -> None:
    """Set tags on a model version."""
    for key, value in tags.items():
        MlflowClient().set_model_version_tag(model.name, str(model.version), key, value)


def get_version_tags(model: ModelVersion) -> dict[str, str]:
    """Return the tags of a model version."""
    return dict(MlflowClient().get_model_version(model.name, str(model.version)).tags)


def check_write_permission(name: str) -> None:
    """Raise InputError if the user may not add a version to `name`. Call it before training."""
    with translate_store_errors(f"add a version to the model {name}"):
        try:
            # Unity Catalog rejects a search with a filter.
            MlflowClient().get_registered_model(name)
        except MlflowException as error:
            # A server without a default read permission reports a new name as forbidden.
            if error.get_http_status_code() in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                return
            raise
        try:
            MlflowClient().delete_registered_model_tag(name, "a tag that no model has")
        except MlflowException as error:
            if error.get_http_status_code() != HTTPStatus.NOT_FOUND:
                raise


def check_registered(name: str) -> None:
    """Raise InputError if no model is registered as `name`."""
    with open_existing_store(f"the model {name}"):
        MlflowClient().get_registered_model(name)


def resolve_model_version(uri: str) -> ModelVersion | None:
    """Return the version that a registry URI currently refers to, or None for another URI."""
    _validate_model_uri(uri)
    if not (match := _VERSION_URI_PATTERN.fullmatch(uri)):
        return None
    name, alias, version, stage = match.groups()
    with open_existing_store(uri):
        if alias:
            version = MlflowClient().get_model_version_by_alias(name, alias).version
        elif stage:
            version = _find_latest_version(name, stage.capitalize())
    return ModelVersion(name, int(version))


@contextmanager
def download_model(uri: str) -> Iterator[Path]:
    """Yield a directory with the files of a model URI. It exists only inside the context."""
    _validate_model_uri(uri)
    is_in_store = uri.startswith(("models:", "runs:"))
    with TemporaryDirectory() as directory:
        with open_existing_store(uri) if is_in_store else translate_store_errors(f"read {uri}"):
            path = mlflow.artifacts.download_artifacts(uri, dst_path=directory)
        yield Path(path)


def predict_in_subprocess(directory: Path, documents: pd.DataFrame) -> list[dict[str, Any]]:
    """Predict as a server would: in a new process, with the code stored in the model `directory`.

    On failure, raises InputError with the last line of the process's standard error.
    """
    with TemporaryDirectory() as working_directory:
        output_path = Path(working_directory, "predictions.json")
        try:
            subprocess.run(
                [sys.executable, "-P", "-c", _PREDICT_SCRIPT, directory, output_path],
                input=json.dumps(documents.to_dict("list")),
                capture_output=True,
                text=True,
                check=True,
                cwd=working_directory,
                timeout=_SUBPROCESS_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise InputError(f"prediction timed out after {error.timeout:.0f} seconds") from None
        except subprocess.CalledProcessError as error:
            output = error.stderr.strip() or f"exit status {error.returncode}"
            raise InputError(output.splitlines()[-1]) from None
        return json.loads(output_path.read_bytes())


def _remove_local_paths(model_uri: str) -> None:
    """Rewrite a logged model's MLmodel without the absolute paths that MLflow records there."""
    model = mlflow.models.Model.load(model_uri)
    flavor = model.flavors[mlflow.pyfunc.FLAVOR_NAME]
    model.artifact_path = "model"
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    with TemporaryDirectory() as directory:
        model.save(str(Path(directory, "MLmodel")))
        MlflowClient().log_model_artifacts(str(model.model_id), directory)


def _build_signature(preprocessor: Preprocessor) -> ModelSignature:
    """List the usual spellings of each field, since `pyfunc.predict` drops unlisted columns."""
    fields = (*COLUMN_SPECS["id"].aliases, *get_text_fields(preprocessor))
    spellings = preprocessor.input_columns + [
        change_case(field.replace("_", separator))
        for field in (*fields, *map(normalize_column_name, preprocessor.input_columns))
        for change_case in (str.lower, str.capitalize, str.title, str.upper)
        for separator in "_ "
    ]
    # MLflow replaces the name 0 with the column's position, so it must come first.
    names: list[Any] = [UNNAMED_COLUMN, SECOND_UNNAMED_COLUMN, *dict.fromkeys(spellings)]
    # With a string type, MLflow would reject integer ids and a column of missing values.
    inputs = Schema([ColSpec(AnyType(), name, required=False) for name in names])
    return ModelSignature(inputs, _OUTPUT_SCHEMA, _PARAM_SCHEMA)


def _find_latest_version(name: str, stage: str) -> int:
    models = MlflowClient().get_registered_model(name).latest_versions
    versions = [int(model.version) for model in models if stage in ("Latest", model.current_stage)]
    if not versions:
        raise InputError(f"models:/{name}/{stage} matches no version of {name}.")
    return max(versions)


def _validate_model_uri(uri: str) -> None:
    """Reject a mistyped URI, which MLflow would report as an unknown stage, model id or scheme."""
    match = re.fullmatch(r"models?:/*([^/@]*).*", uri)
    is_valid = _VERSION_URI_PATTERN.fullmatch(uri) or re.fullmatch(r"models:/m-[0-9a-f]+", uri)
    if match and not is_valid:
        base = f"models:/{match[1]}"
        raise InputError(f"{uri} names no version. Write {base}@{CHAMPION_ALIAS} or {base}/1.")
