"""Parse and limit the requests of MLflow's scoring server.

The server has no hook for this. Its own parser shifts the values of `instances` with different
keys, drops unknown fields and parameters, and infers types for CSV cells. It also returns status
500 for a request without a content type, and echoes a rejected request in full. Its function
`invocations`, which receives the request body, is therefore wrapped here. This is hdlflow's only
patch of MLflow.
"""

import json
import sys
from contextlib import suppress
from difflib import get_close_matches
from io import BytesIO, StringIO
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from pyarrow.parquet import ParquetFile

from hdlflow.errors import InputError
from hdlflow.models.base import Model
from hdlflow.options import PredictionOptions

MAX_REQUEST_MEGABYTES = 32
PARAM_NAMES = PredictionOptions.__match_args__
# The column of documents that are plain strings, as `pandas.DataFrame(["a", "b"])` names it.
UNNAMED_COLUMN = 0
_MAX_DOCUMENTS = 10_000
_MAX_NETWORK_DOCUMENTS = 2_000
# A document with `evidence` costs about as much as this many without.
_EVIDENCE_COST_FACTOR = 50
_MAX_MESSAGE_LENGTH = 1000
_SERVER_MODULE = "mlflow.pyfunc.scoring_server"
_DATA_KEYS = ("inputs", "instances", "dataframe_records", "dataframe_split")
_MIN_KEY_SIMILARITY = 0.75

type _Request = tuple[pd.DataFrame, dict[str, Any]]


def get_max_request_documents(model: Model) -> int:
    """Return how many documents two cores can predict within the server's 60-second timeout."""
    return _MAX_NETWORK_DOCUMENTS if model.capabilities.runs_networks else _MAX_DOCUMENTS


def check_evidence_limit(document_count: int, max_documents: int) -> None:
    """Reject a request with too many documents for `evidence`. Only a server has this limit."""
    limit = max_documents // _EVIDENCE_COST_FACTOR
    if _is_scoring_server() and document_count > limit:
        raise MlflowException.invalid_parameter_value(
            f"The request has {document_count:,} documents. With `evidence` the limit is {limit}."
        )


def install_request_validation(max_documents: int) -> None:
    """Wrap the scoring server's `invocations`. Does nothing outside a server process.

    A parsed request goes to the served model's `predict_documents`. MLflow still handles an
    unsupported content type, and a model without that method, such as a user's own wrapper.
    """
    if not _is_scoring_server():
        return
    server: Any = sys.modules[_SERVER_MODULE]
    invocations = server.invocations

    def validate_and_invoke(body: bytes, content_type: str | None, model: Any, *args: Any) -> Any:
        try:
            _check_envelope(body, content_type)
            parse, predict = _get_parser(str(content_type)), _get_predict_method(model)
            if not (parse and predict):
                return invocations(body, content_type, model, *args)
            output = StringIO()
            server.predictions_to_json(predict(*parse(body, max_documents)), output)
            return server.InvocationsResponse(output.getvalue(), 200, "application/json")
        except RecursionError:
            message = "The request is nested too deeply."
            return build_response(MlflowException.invalid_parameter_value(message))
        except InputError as error:
            return build_response(MlflowException.invalid_parameter_value(str(error)))
        except MlflowException as error:
            return build_response(error)

    def build_response(error: MlflowException) -> Any:
        error.message = error.message.rpartition("\nError: ")[2]
        if len(error.message) > _MAX_MESSAGE_LENGTH:
            half = _MAX_MESSAGE_LENGTH // 2
            error.message = f"{error.message[:half]} ... {error.message[-half:]}"
        status = error.get_http_status_code()
        return server.InvocationsResponse(error.serialize_as_json(), status, "application/json")

    server.invocations = validate_and_invoke


def build_frame_from_columns(columns: dict[Any, list[Any]]) -> pd.DataFrame:
    """Return a DataFrame of unconverted cells. Raises InputError if the lists differ in length."""
    lengths = {name: len(cells) for name, cells in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"Each field needs one value per document, but the lengths are {lengths}.")
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})


def _is_scoring_server() -> bool:
    return f"{_SERVER_MODULE}.app" in sys.modules


def _get_predict_method(model: Any) -> Any:
    with suppress(MlflowException):
        return getattr(model.unwrap_python_model(), "predict_documents", None)
    return None


def _get_parser(content_type: str) -> Any:
    parsers = {
        "application/json": _parse_json,
        "text/csv": _parse_csv,
        "application/vnd.apache.parquet": _parse_parquet,
    }
    return parsers.get(content_type.lower().replace(" ", "").removesuffix(";charset=utf-8"))


def _check_envelope(body: bytes, content_type: str | None) -> None:
    if len(body) > MAX_REQUEST_MEGABYTES * 10**6:
        raise InputError(
            f"The request has {len(body):,} bytes. The limit is {MAX_REQUEST_MEGABYTES} MB."
        )
    if not content_type:
        raise InputError("The request needs a Content-Type: application/json or text/csv.")


def _check_document_count(document_count: int, max_documents: int) -> None:
    if document_count > max_documents:
        raise InputError(
            f"The request has {document_count:,} documents. The limit is {max_documents:,}; "
            "`hdlflow predict` has none."
        )


def _parse_json(body: bytes, max_documents: int) -> _Request:
    try:
        request = json.loads(body)
    except ValueError as error:
        raise InputError(f"The request is not valid JSON: {error}") from None
    data_keys = [key for key in _DATA_KEYS if key in request] if isinstance(request, dict) else []
    if len(data_keys) != 1:
        raise InputError(
            f"The request must be a JSON object with exactly one of {', '.join(_DATA_KEYS)}."
        )
    (data_key,) = data_keys
    data, params = request.pop(data_key), request.pop("params", None)
    if not isinstance(params, dict | None):
        raise InputError(f"`params` must be an object, not {type(params).__name__}.")
    for key in request:
        if get_close_matches(key.lower(), ["params", *PARAM_NAMES], cutoff=_MIN_KEY_SIMILARITY):
            raise InputError(f"The request has an unknown key `{key}`. Put parameters in `params`.")
    parse = _parse_split if data_key == "dataframe_split" else _parse_documents
    return parse(data, max_documents), params or {}


def _parse_documents(data: Any, max_documents: int) -> pd.DataFrame:
    """Parse one document, a list of them, or one list a field. A document is a dict or a string."""
    if isinstance(data, dict) and data and all(isinstance(cell, list) for cell in data.values()):
        _check_document_count(max(map(len, data.values())), max_documents)
        return build_frame_from_columns(data)
    documents = [data] if isinstance(data, dict | str) else data
    if not (isinstance(documents, list) and documents):
        raise InputError("The request has no documents. Send a list of objects or of strings.")
    _check_document_count(len(documents), max_documents)
    records = [item if isinstance(item, dict) else {UNNAMED_COLUMN: item} for item in documents]
    return pd.DataFrame(records, dtype=object)


def _parse_split(table: Any, max_documents: int) -> pd.DataFrame:
    if not (isinstance(table, dict) and isinstance(table.get("data"), list)):
        raise InputError("`dataframe_split` must be an object with the lists `columns` and `data`.")
    columns = table.get("columns", [UNNAMED_COLUMN])
    if not (isinstance(columns, list) and all(isinstance(name, str | int) for name in columns)):
        raise InputError("`columns` must be a list of field names.")
    _check_document_count(len(table["data"]), max_documents)
    rows = [row if isinstance(row, list) else [row] for row in table["data"]]
    for number, row in enumerate(rows, 1):
        if len(row) != len(columns):
            raise InputError(
                f"Row {number} of `data` has {len(row)} cells, and `columns` has {len(columns)}."
            )
    return pd.DataFrame(rows, columns=columns, dtype=object)


def _parse_csv(body: bytes, max_documents: int) -> _Request:
    try:
        # With a header row, pandas would read the surplus cells of long rows as an index.
        table = pd.read_csv(
            BytesIO(body), header=None, dtype=object, na_filter=False, low_memory=False
        )
    except ValueError as error:
        raise InputError(f"The request is not valid UTF-8 CSV: {str(error).strip()}") from None
    _check_document_count(len(table) - 1, max_documents)
    return table[1:].set_axis(table.iloc[0].tolist(), axis=1), {}


def _parse_parquet(body: bytes, max_documents: int) -> _Request:
    try:
        file = ParquetFile(BytesIO(body))
        _check_document_count(file.metadata.num_rows, max_documents)
        return build_frame_from_columns(file.read().to_pydict()), {}
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"The request is not valid Parquet: {error}") from None


# Part of stored format 1: the script inside release 0.1.0's models imports these names.
check_explainable = check_evidence_limit
guard_server = install_request_validation
most_documents = get_max_request_documents
