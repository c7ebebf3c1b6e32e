"""Tests of S3 and HTTP access, against a minimal server on the loopback interface."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from zlib import crc32

import pytest

from hdlflow.errors import InputError
from hdlflow.io.remote import check_output, download_file, fetch_input, restore_s3_uris
from tests.support.http import serve_status

pytestmark = pytest.mark.usefixtures("empty_cache")
URI = "s3://bucket/a.csv"


class S3Handler(BaseHTTPRequestHandler):
    """Serves `server.objects` in one bucket, after failing `server.failure_count` requests."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        body = self.server.objects.get(path.removeprefix("/bucket/"))
        if "list-type" in query:
            entry = "<Contents><Key>{}</Key><ETag>1</ETag></Contents>"
            entries = "".join(map(entry.format, self.server.objects))
            body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        self.server.failure_count -= 1
        self.send_response(503 if self.server.failure_count >= 0 else 200 if body else 404)
        self.send_header("ETag", f'"{crc32(body or b"")}"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), S3Handler) as server:
        server.objects = {"a.csv": b"title"}
        server.failure_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server
        server.shutdown()


def test_fetch_input_retries_server_errors(server):
    server.failure_count = 2
    assert fetch_input(URI).read_text() == "title"


def test_fetch_input_reports_status_after_max_attempts(server, monkeypatch):
    server.failure_count = 2
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with pytest.raises(InputError, match=r"Cannot read s3://bucket/a\.csv: .*503"):
        fetch_input(URI)


@pytest.mark.parametrize("variable", ["MLFLOW_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_fetch_input_prefers_s3_specific_endpoint(server, monkeypatch, variable):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{server.url}/unused")
    monkeypatch.setenv(variable, server.url)
    assert fetch_input(URI).read_text() == "title"


def test_fetch_input_refetches_object_changed_within_one_second(server):
    fetch_input(URI)
    server.objects["a.csv"] = b"other"
    assert fetch_input(URI).read_text() == "other"


def test_fetch_input_ignores_keys_with_parent_components(server, empty_cache):
    server.objects = {"papers/a.csv": b"title", "papers/../../b.csv": b"title"}
    directory = fetch_input("s3://bucket/papers", include=lambda _: True)
    assert list(empty_cache.rglob("*.csv")) == [directory / "a.csv"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s3://bucket/../a.csv", "should be s3://BUCKET/KEY"),
        ("s3://bucket/absent.csv", r"no object s3://bucket/absent\.csv"),
        ("gs://bucket/a.csv", "expected a local path or an s3:// URI"),
    ],
)
def test_fetch_input_rejects_invalid_location(server, location, message):
    with pytest.raises(InputError, match=message):
        fetch_input(location)


def test_restore_s3_uris_replaces_cache_path(server):
    assert restore_s3_uris(f"Cannot parse {fetch_input(URI)}") == f"Cannot parse {URI}"


def test_download_file_does_not_retry_refusal(tmp_path):
    with (
        serve_status(403) as server,
        pytest.raises(InputError, match="With a web browser, save it"),
    ):
        download_file(f"{server.url}/ref.tsv", tmp_path, "save it")
    assert server.request_count == 1
    assert not list(tmp_path.iterdir())


def test_download_file_reports_status_without_password(server, tmp_path, monkeypatch):
    monkeypatch.setattr("hdlflow.io.remote.DOWNLOAD_RETRIES", 0)
    url = server.url.replace("://", "://user:dummy@") + "/absent.csv"
    with pytest.raises(InputError, match=r"://\*\*\*@.* \(404 Not Found\).* or pass a path\.$"):
        download_file(url, tmp_path, "pass a path")


def test_fetch_input_replaces_truncated_copy(server):
    fetch_input(URI).write_text("tit")
    assert fetch_input(URI).read_text() == "title"


def test_download_file_replaces_truncated_copy(server, tmp_path):
    url = f"{server.url}/bucket/a.csv"
    download_file(url, tmp_path, "").write_text("tit")
    assert download_file(url, tmp_path, "").read_text() == "title"


def test_check_output_applies_to_s3_objects(server):
    def is_earlier_output(path):
        return path.read_text() == "output"

    server.objects["earlier.csv"] = b"output"
    check_output("s3://bucket/new.csv", "out", [], is_earlier_output, overwrite=False)
    check_output("s3://bucket/earlier.csv", "out", [], is_earlier_output, overwrite=False)
    check_output(URI, "out", [], is_earlier_output, overwrite=True)
    with pytest.raises(InputError, match="is not an earlier output"):
        check_output(URI, "out", [], is_earlier_output, overwrite=False)
    for location in (fetch_input(URI), URI, "s3://bucket"):
        with pytest.raises(InputError, match="would overwrite the input"):
            check_output(URI, "out", [location], is_earlier_output, overwrite=True)
