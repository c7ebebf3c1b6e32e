"""The wrapper of MLflow's scoring server, and the parts of that server that it relies on."""

import inspect
import json
import sys
from types import ModuleType, SimpleNamespace

import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

from hdlflow.tracking.request_limits import install_request_validation

MAX_DOCUMENTS = 3
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
BANKS = "Central banks set interest rates to control inflation"
WAGES = "Minimum wages and the employment of young workers"
TRADE = "Tariffs reduce exports and international trade"
GERMAN = "Die Steuererklärung muss bis zum Ende des Jahres beim Finanzamt eingereicht werden."
RECORDS = [{"id": 7, "title": BANKS}, {"ABSTRACT": WAGES}, {"id": "NA", "Article-Title": TRADE}]
COLUMNS = {
    "id": ["7", None, "NA"],
    "title": [BANKS, None, None],
    "ABSTRACT": [None, WAGES, None],
    "Article-Title": [None, None, TRADE],
}
ROWS = list(zip(*COLUMNS.values(), strict=True))


@pytest.fixture
def invoke(monkeypatch, pyfunc_model):
    """A function that passes a body to the wrapped `invocations`, and returns status and JSON."""
    monkeypatch.setitem(sys.modules, f"{scoring_server.__name__}.app", ModuleType("app"))
    monkeypatch.setattr(scoring_server, "invocations", scoring_server.invocations)
    install_request_validation(MAX_DOCUMENTS)

    def invoke_server(body, content_type=JSON):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        response = scoring_server.invocations(body, content_type, pyfunc_model, None)
        return response.status, json.loads(response.response)

    return invoke_server


def build_response(classifier, documents, **options):
    return 200, {"predictions": classifier.predict(documents, **options).to_dict("records")}


def test_scoring_server_invocations_takes_body_content_type_and_model():
    parameters = list(inspect.signature(scoring_server.invocations).parameters)
    assert parameters[:3] == ["data", "content_type", "model"]


def test_install_request_validation_patches_nothing_outside_server():
    invocations = scoring_server.invocations
    install_request_validation(MAX_DOCUMENTS)
    assert scoring_server.invocations is invocations


@pytest.mark.usefixtures("invoke")
def test_request_to_another_model_is_parsed_by_mlflow():
    model = SimpleNamespace(unwrap_python_model=object, metadata=None, predict=lambda data: data)
    response = scoring_server.invocations(b'{"inputs": [1, 2]}', JSON, model, None)
    assert json.loads(response.response) == {"predictions": [1, 2]}


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ({"inputs": RECORDS}, JSON),
        ({"instances": RECORDS}, "application/json; charset=UTF-8"),
        ({"dataframe_records": RECORDS}, JSON),
        ({"inputs": COLUMNS}, JSON),
        ({"dataframe_split": {"columns": list(COLUMNS), "data": ROWS, "index": [5, 5, 1]}}, JSON),
        (pd.DataFrame(COLUMNS).to_csv(index=False).encode(), CSV),
        (pd.DataFrame(COLUMNS).to_parquet(), PARQUET),
    ],
    ids=["inputs", "instances", "records", "columns", "split", "csv", "parquet"],
)
def test_each_document_is_predicted_on_its_own_fields(invoke, classifier, body, content_type):
    documents = pd.DataFrame({"id": ["7", "2", "NA"], "text": [BANKS, WAGES, TRADE]})
    assert invoke(body, content_type) == build_response(classifier, documents)


@pytest.mark.parametrize(
    ("inputs", "texts"),
    [
        ({"text": [BANKS, WAGES]}, [BANKS, WAGES]),
        ([BANKS, None, {"text": WAGES}], [BANKS, "", WAGES]),
        (BANKS, [BANKS]),
        ({"text": BANKS, "author": ["Smith"]}, [BANKS]),
        ([{"text": BANKS, "year": 2001, "context": WAGES, "document_type": WAGES}], [BANKS]),
    ],
)
def test_inputs_accept_strings_and_ignore_unrelated_fields(invoke, classifier, inputs, texts):
    assert invoke({"inputs": inputs}) == build_response(classifier, texts)


def test_csv_cells_are_text(invoke, classifier):
    documents = pd.DataFrame({"id": ["007", "1.50"], "title": ["1984", "2001"]})
    assert invoke(b"id,title\n007,1984\n1.50,2001\n", CSV) == build_response(classifier, documents)


def test_integer_ids_keep_all_digits_next_to_missing_id(invoke):
    large_id = 2**62 + 1
    _, response = invoke({"instances": [{"id": large_id, "text": BANKS}, {"text": WAGES}]})
    assert [row["id"] for row in response["predictions"]] == [str(large_id), "2"]


@pytest.mark.parametrize(
    "params",
    [{"threshold": 0.01}, {"exclude": ["E", "J"]}, {"exclude": "E,J"}, {"withhold": False}],
)
def test_params_reach_classifier(invoke, classifier, params):
    texts = [BANKS, WAGES, GERMAN]
    expected = build_response(classifier, texts, **params)
    assert invoke({"inputs": texts, "params": params}) == expected
    assert invoke({"inputs": texts}) != expected


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (b"{}", None, "needs a Content-Type"),
        ({"inputs": [{}] * 4}, JSON, "4 documents. The limit is 3"),
        ({"inputs": {"text": [""] * 4}}, JSON, "4 documents. The limit is 3"),
        (b"text\na\nb\nc\nd\n", CSV, "4 documents. The limit is 3"),
        (pd.DataFrame({"text": [""] * 4}).to_parquet(), PARQUET, "4 documents. The limit is 3"),
        (b"id,title\n1,Banks, money\n2,Wages, hours\n", CSV, "Expected 2 fields in line 2, saw 3"),
        (b"text\n\xff", CSV, "UTF-8"),
        (b"text", PARQUET, "not valid Parquet"),
        ({"inputs": {"id": [1], "text": ["a", "b"]}}, JSON, "one value per document"),
        ({"dataframe_split": {"columns": ["text"], "data": [["a", "b"]]}}, JSON, "has 2 cells"),
        ({"dataframe_records": [{"text": ["a", "b"]}]}, JSON, "must be text"),
        ({"inputs": [["a", "b"]]}, JSON, "must be text"),
        ({"inputs": ["a"], "instances": ["b"]}, JSON, "exactly one of"),
        ({"inputs": [{"abstract": "a"}, {"abstact": "b"}]}, JSON, "`abstact`. Did you mean `abstr"),
        (b"Titel,text\na,b\n", CSV, "`Titel`. Did you mean `title`"),
        ({"inputs": [{"title": "a", "texts": "b"}]}, JSON, "`texts`"),
        ({"inputs": ["a"], "params": {"precison": 0.8}}, JSON, "Unknown parameter `precison`"),
        ({"inputs": ["a"], "params": {"evidense": False}}, JSON, "Unknown parameter `evidense`"),
        ({"inputs": ["a"], "parameters": {"top_k": 1}}, JSON, "`parameters`"),
        ({"inputs": ["a"], "top_k": 1}, JSON, "`top_k`"),
        ({"inputs": ["a"], "params": [1]}, JSON, "`params` must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected_with_cause(invoke, body, content_type, message):
    status, response = invoke(body, content_type)
    assert status == 400
    assert message in response["message"]
