"""The review server as a subprocess: its JSON routes, and its page in headless Chromium."""

import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pandas as pd
import psutil
import pytest
import requests
from playwright.sync_api import expect, sync_playwright

import hdlflow
from hdlflow.corpus.preprocessing import MAX_TEXT_LENGTH
from hdlflow.corpus.sources import SAMPLE_PATH
from hdlflow.taxonomy.jel import load_jel_taxonomy

pytestmark = pytest.mark.xdist_group("review")
PHONE_WIDTH = 360
MARKUP = "<img src=x onerror <script>alert(1)"
BANKS_RECORD = (
    "Template-Type: ReDIF-Paper 1.0\r\nAuthor-Name: Zoë\r\nTitle: Monetary policy and banks\r\n"
    "Abstract: 📈 When the central bank raises its policy rate, banks cut loans\r\n"
    "  and monetary tightening lowers inflation.\r\n{}Handle: RePEc:a:b:1\r\n"
)
SCHOOLS_RECORD = (
    "template-type: ReDIF-Paper 1.0\nTitle: Teachers and pupils' test scores in schools\n"
    "Abstract: Smaller classes raise the achievement of pupils in secondary schools.\n"
    "Classification-JEL: {}\nHandle: RePEc:a:b:2"
)
GERMAN_RECORD = (
    f"Template-Type: ReDIF-Paper 1.0\nTitle: {MARKUP}\nHandle: <b>3</b>\nAbstract: Die Löhne "
    "junger Arbeitnehmer sinken noch jahrelang nach einer schweren Wirtschaftskrise.\n"
)


class Server(NamedTuple):
    process: subprocess.Popen
    url: str


@pytest.fixture(scope="module")
def start_server(jel_model_directory):
    """A function that starts `hdlflow review` with the given arguments."""
    processes = []

    def start_process(*arguments):
        command = [sys.executable, "-m", "hdlflow", "review", f"--model={jel_model_directory}"]
        process = subprocess.Popen(
            [*command, "--browser=no", *arguments], stderr=subprocess.PIPE, text=True
        )
        processes.append(process)
        output = ""
        for line in process.stderr:
            output += line
            if match := re.search(r"http://\S+", line):
                return Server(process, match[0])
        pytest.fail(output)

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def server(start_server, tmp_path_factory):
    """A server with the first 20 sample documents."""
    data_path = tmp_path_factory.mktemp("review") / "documents.parquet"
    pd.read_json(SAMPLE_PATH, lines=True)[:20].to_parquet(data_path)
    return start_server(f"--data={data_path}")


@pytest.fixture(scope="module")
def call_api(server):
    """A function that sends a POST request if it is given a body, otherwise a GET request."""

    def send_request(route, body=None, **kwargs):
        method = "GET" if body is None else "POST"
        return requests.request(method, f"{server.url}api/{route}", json=body, **kwargs)

    return send_request


@pytest.fixture(scope="module")
def document_routes(call_api):
    return (f"documents/{entry['key']}" for entry in call_api("queue").json())


@pytest.fixture
def document_route(document_routes):
    """The route of a document that no other test has modified."""
    return next(document_routes)


def get_decisions(response):
    return {row["label"]: row["decision"] for row in response.json()["rows"] if row["decision"]}


def test_server_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    addresses = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
    assert addresses == {"127.0.0.1"}


def test_server_reports_port_in_use(jel_model_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(hdlflow.InputError, match=f"Cannot use port {port}"):
            hdlflow.review(model=jel_model_directory, port=port)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "127.0.0.1.example"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_request_can_neither_read_nor_write(call_api, document_route, headers):
    body = {"labels": ["E52"], "decision": "accepted"}
    assert call_api("queue", headers=headers).status_code == 403
    assert call_api(f"{document_route}/decision", body, headers=headers).status_code == 403
    assert not get_decisions(call_api(document_route))


def test_queue_is_sorted_by_ascending_expected_f1(call_api):
    scores = [entry["expected_f1"] for entry in call_api("queue").json()]
    assert scores == sorted(scores)
    assert scores[0] < scores[-1]


def test_concurrent_decisions_are_all_stored(call_api, document_route):
    labels = load_jel_taxonomy().ids[-24:]

    def accept_label(label):
        body = {"labels": [label], "decision": "accepted"}
        call_api(f"{document_route}/decision", body).raise_for_status()

    with ThreadPoolExecutor(max_workers=8) as executor:
        list(executor.map(accept_label, labels))
    assert get_decisions(call_api(document_route)) == dict.fromkeys(labels, "accepted")


def test_decisions_stay_consistent_with_hierarchy(call_api, document_route):
    def apply_decision(label, decision):
        body = {"labels": [label], "decision": decision}
        return get_decisions(call_api(f"{document_route}/decision", body))

    apply_decision("Z11", "accepted")
    assert apply_decision("Z", "rejected") == {"Z": "rejected", "Z11": "rejected"}
    assert apply_decision("Z12", "accepted") == {"Z11": "rejected", "Z12": "accepted"}
    assert apply_decision("Z11", None) == {"Z12": "accepted"}


@pytest.mark.parametrize(
    ("query", "expected_label"),
    [
        ("e5", "E5"),
        ("WAGE diff", "J31"),
        ("asia labor hist", "N35"),
        ("f230", "F23"),
        ("labour discrimination", "J7"),
        ("(", None),
    ],
)
def test_search_matches_id_or_name(call_api, query, expected_label):
    key = call_api("queue").json()[0]["key"]
    results = call_api(f"documents/{key}/search", params={"query": query}).json()
    assert (results[0]["label"] if results else None) == expected_label


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (
            "documents/none/decision",
            {"labels": [], "decision": None},
            "not in the data under review",
        ),
        ("text/evidence", {"title": "Banks", "labels": ["XYZ"]}, "has no label 'XYZ'"),
        ("text", {"title": 5}, "title"),
        ("text", {"title": "a" * (MAX_TEXT_LENGTH + 1)}, f"{MAX_TEXT_LENGTH:,}"),
    ],
    ids=["unknown key", "unknown label", "wrong type", "long text"],
)
def test_invalid_request_reports_its_cause(call_api, route, body, message):
    response = call_api(route, body)
    assert response.status_code == 400
    assert message in response.json()["message"]


@pytest.fixture(scope="module")
def browser(require_programs):
    require_programs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser):
    """A function that opens a tab. A script error or a request to another server fails the test."""
    context = browser.new_context()
    script_errors, requested_urls, server_urls = [], [], []
    context.on("weberror", lambda event: script_errors.append(event.error))
    context.on("request", lambda request: requested_urls.append(request.url))

    def open_tab(server):
        server_urls.append(server.url)
        page = context.new_page()
        page.goto(server.url)
        return page

    yield open_tab
    context.close()
    assert not script_errors
    assert not [url for url in requested_urls if not url.startswith(tuple(server_urls))]


def build_archive_files(banks_field, schools_labels):
    return {
        "wp/1.rdf": BANKS_RECORD.format(banks_field).encode(),
        "wp/2.rdf": SCHOOLS_RECORD.format(schools_labels).encode(),
        "wp/3.rdf": GERMAN_RECORD.encode("cp1252"),
        "wp/1.pdf": bytes(range(256)),
        "aaaarch.rdf": b"Template-Type: ReDIF-Archive 1.0\nHandle: RePEc:a\n",
    }


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def get_tree_row(page, label):
    return page.locator(f'#tree [data-label="{label}"]')


def open_document(page, title):
    page.locator("#entries li", has_text=title).first.click()
    expect(page.locator("h1")).to_contain_text(title)


def test_page_exports_archive_after_two_tabs_and_server_crash(start_server, open_page, tmp_path):
    archive, original_files = tmp_path / "archive", build_archive_files("", "I21,F31")
    (archive / "wp").mkdir(parents=True)
    for name, content in original_files.items():
        (archive / name).write_bytes(content)
    server = start_server(f"--data={archive}")
    page, second_page = open_page(server), open_page(server)

    # The flagged document comes first. It has no suggestions, and its markup is not rendered.
    expect(page.locator("#flag")).to_contain_text("not in the training language")
    expect(page.locator("#position")).to_contain_text("<b>3</b>")
    expect(page.locator("img, #position b, .suggested")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator("#progress")).to_have_text("1 of 3 done")

    # Two tabs edit the same document.
    open_document(second_page, "Monetary policy")
    open_document(page, "Monetary policy")
    expect(get_tree_row(page, "E52")).to_have_attribute("aria-selected", "true")
    phrase = "monetary tightening"
    expect(page.locator("#text mark", has_text=phrase)).to_have_text(phrase)
    page.keyboard.type("a/deflation")
    page.keyboard.press("Enter")
    expect(page.locator("#export-preview")).to_contain_text("E52, E31")
    second_preview = second_page.locator("#export-preview")
    second_page.keyboard.type("G21\n")
    expect(second_preview).to_contain_text("E52, E31, G21")
    get_tree_row(second_page, "E").get_by_label("reject").dispatch_event("click")
    expect(second_preview).to_have_text("Will be exported: G21")
    second_page.keyboard.press("u")
    expect(second_preview).to_contain_text("E52, E31, G21")
    second_page.reload()
    expect(second_page.locator("h1")).to_contain_text("Monetary policy")

    # Reject a finding of the audit.
    page.keyboard.press("2")
    page.locator("#entries li", has_text="F31 may be wrong").click()
    page.keyboard.press("r")
    expect(page.locator("#export-preview")).to_have_text("Will be exported: I21")

    server.process.kill()
    server.process.wait()
    page.keyboard.press("a")
    expect(page.locator("#notice")).to_contain_text("Action failed")
    page = open_page(start_server(f"--data={archive}"))
    expect(page.locator("#progress")).to_have_text("1 of 3 done")
    page.keyboard.press("e")
    expect(page.locator("#notice")).to_contain_text("with changed labels: 2")

    export_directory = tmp_path / "archive-reviewed"
    expected_files = build_archive_files("Classification-JEL: E31; E52; G21\r\n", "I21")
    assert read_files(export_directory) == expected_files
    assert read_files(archive) == original_files
    dataset = hdlflow.prepare(data=export_directory, out=tmp_path / "prepared").dataset
    assert dataset.documents["labels"].tolist() == [["E31", "E52", "G21"], ["I21"]]


def test_page_shows_tree_and_evidence_for_pasted_text_on_phone(start_server, open_page):
    page = open_page(start_server("--corpus=sample"))
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
    page.get_by_label("Title").fill("Teachers, pupils and test scores in schools")
    expect(get_tree_row(page, "I21")).to_have_attribute("aria-level", "3")
    expect(page.locator("#evidence")).to_contain_text("Similar to sample-")
    expect(page.locator("h1 mark").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
