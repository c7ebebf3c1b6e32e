"""Send concurrent valid and invalid requests to a served model; check responses and memory."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import click
import pandas as pd
import psutil
import requests

import hdlflow
from benchmarks.measure import build_environment, serve_model
from hdlflow.corpus.preprocessing import MAX_TEXT_LENGTH, join_text_columns
from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import resolve_source
from hdlflow.inference.classifier import Classifier
from hdlflow.tracking.request_limits import MAX_REQUEST_MEGABYTES, get_max_request_documents

CLIENT_COUNT = 16
ROUND_COUNT = 10
OVERSIZED_INTERVAL = 200
MALFORMED_INTERVAL = 4
MAX_ERROR_BYTES = 10_000
JSON_CONTENT_TYPE = "application/json"
EDGE_CASE_TEXTS = [
    "",
    None,
    " ",
    "利率与银行贷款",
    "Ставки и кредиты банков",
    "أسعار الفائدة",
    "💶 bank\0",
]
MALFORMED_BODIES = [
    b"",
    b"null",
    b'{"inputs": null}',
    b'{"inputs": []}',
    b'{"inputs": [{"title": 5}]}',
    b'{"dataframe_records": [{"text": ["a"]}]}',
    b'{"inputs": [{"abstact": "a"}]}',
    b'{"inputs": ["a"], "params": {"precison": 0.8}}',
    b'{"inputs": [{"title": "cut',
    b"\xff\xfe",
    b"[" * 100_000,
]


@dataclass(frozen=True)
class Request:
    """A request and its `expected` predictions; None means that HTTP 400 is expected."""

    kind: str
    body: bytes
    content_type: str | None = JSON_CONTENT_TYPE
    expected: list[dict[str, Any]] | None = None


class RequestResult(NamedTuple):
    """Whether the response to a request was the expected one, and its latency."""

    kind: str
    passed: bool
    seconds: float


def generate_requests(classifier: Classifier, request_count: int) -> list[Request]:
    """Generate valid, malformed and oversized requests.

    Document ids are specific to their request, to detect a response sent to the wrong client.
    """
    sample_texts = join_text_columns(read_documents(resolve_source("sample")).rows)
    texts = [*sample_texts, *EDGE_CASE_TEXTS * 10]
    texts.append(" ".join(text or "" for text in texts))
    predictions = classifier.predict(pd.DataFrame({"text": texts})).to_dict("records")
    oversized_inputs = [
        [{"text": "bank"}] * (get_max_request_documents(classifier.model) + 1),
        [{"text": "a" * (MAX_TEXT_LENGTH + 1)}],
        [{"text": "a" * MAX_REQUEST_MEGABYTES * 10**6}],
    ]
    oversized_bodies = [json.dumps({"inputs": inputs}).encode() for inputs in oversized_inputs]
    rng = random.Random(0)

    def generate_request(index: int) -> Request:
        if index % OVERSIZED_INTERVAL == 0:
            body_index = index // OVERSIZED_INTERVAL % len(oversized_bodies)
            return Request("oversized", oversized_bodies[body_index])
        if index % MALFORMED_INTERVAL == 0:
            body = rng.choice(MALFORMED_BODIES)
            return Request("malformed", body, rng.choice([JSON_CONTENT_TYPE, None]))
        rows = rng.choices(range(len(texts)), k=rng.choice([1, 1, 1, 3]))
        documents = [{"id": f"{index}-{row}", "text": texts[row]} for row in rows]
        data_key = rng.choice(["inputs", "instances", "dataframe_records"])
        body = json.dumps({data_key: documents}).encode()
        expected = [predictions[row] | {"id": f"{index}-{row}"} for row in rows]
        return Request("valid", body, expected=expected)

    return [generate_request(index) for index in range(request_count)]


def run_soak_test(model_uri: str, url: str, request_count: int) -> dict[str, Any]:
    """Send `request_count` requests to `url`, where a child process serves `model_uri`.

    The server's memory is sampled after each round. `memory_ratio` is the minimum of the last
    four rounds over that of rounds 3 to 6; rounds 1 and 2 warm up its threads and allocator.
    """
    all_requests = generate_requests(hdlflow.load(model_uri), request_count)
    port = str(urlsplit(url).port)
    children = psutil.Process().children(recursive=True)
    server = [child for child in children if port in child.cmdline()][-1]

    results: list[RequestResult] = []
    megabytes = []
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for round_index in range(ROUND_COUNT):
            first = round_index * request_count // ROUND_COUNT
            stop = (round_index + 1) * request_count // ROUND_COUNT
            batches = [all_requests[first + i : stop : CLIENT_COUNT] for i in range(CLIENT_COUNT)]
            for client_results in executor.map(partial(_send_requests, url), batches):
                results += client_results
            megabytes.append(round(server.memory_info().rss / 1e6))
    table = pd.DataFrame(results)
    return {
        "requests": dict(Counter(table["kind"])),
        "failures": dict(Counter(table["kind"][~table["passed"]])),
        "requests_per_second": round(request_count / (time.perf_counter() - start)),
        "median_seconds": table.groupby("kind")["seconds"].median().round(3).to_dict(),
        "megabytes": megabytes,
        "memory_ratio": round(min(megabytes[-4:]) / min(megabytes[2:6]), 3),
    }


def _send_requests(url: str, batch: list[Request]) -> list[RequestResult]:
    results = []
    with requests.Session() as session:
        session.trust_env = False
        for request in batch:
            headers = {"Content-Type": request.content_type} if request.content_type else {}
            response = session.post(url, request.body, headers=headers, timeout=120)
            if request.expected is None:
                passed = response.status_code == 400 and len(response.content) < MAX_ERROR_BYTES
            else:
                passed = response.ok and response.json()["predictions"] == request.expected
            results.append(RequestResult(request.kind, passed, response.elapsed.total_seconds()))
    return results


@click.command(help=__doc__)
@click.argument("model")
@click.option("--requests", "request_count", default=10_000, show_default=True)
def main(model: str, request_count: int) -> None:
    """Serve `model` and print the soak test's results as JSON."""
    with serve_model(model, Path(), build_environment()) as url:
        print(json.dumps(run_soak_test(model, url, request_count)))


if __name__ == "__main__":
    main()
