"""Reading and downloading word vectors."""

import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from hdlflow.errors import InputError
from hdlflow.features import glove
from hdlflow.features.glove import fetch_word_vectors, read_glove
from hdlflow.options import DEFAULT_ENCODER

GLOVE_TEXT = "the 1 2\n, 9 9\nbank 3 -4\n"
MAX_TOKENS = 500


@pytest.mark.parametrize(
    "content",
    [
        f"3 2\n{GLOVE_TEXT}",
        f"\ufeff{GLOVE_TEXT}\n",
        GLOVE_TEXT.replace(" ", "\t").replace("\n", " \r\n"),
    ],
    ids=["word2vec header", "byte order mark", "tabs and CRLF"],
)
def test_read_glove_accepts_format_variants(tmp_path, content):
    path = tmp_path / "glove.txt"
    path.write_bytes(content.encode())
    words, table = read_glove(path)
    assert words == ["the", "bank"]
    assert table.tolist() == [[1, 2], [3, -4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [("the 1 2\nbank 3\n", "line 2"), ("the 1 2\nbank nan 1\n", "line 2"), ("", "no word vectors")],
)
def test_read_glove_rejects_invalid_file(tmp_path, content, message):
    path = tmp_path / "glove.txt"
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        read_glove(path)


@pytest.mark.usefixtures("empty_cache")
def test_fetch_word_vectors_downloads_once_and_reads_100d_file(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "glove.6B.zip", "w") as archive:
        archive.writestr("glove.6B.50d.txt", "the 5\n")
        archive.writestr("glove.6B.100d.txt", GLOVE_TEXT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("hdlflow.io.remote.DOWNLOAD_RETRIES", 0)
        monkeypatch.setattr(glove, "GLOVE_URL", f"{base_url}/missing.zip")
        with pytest.raises(InputError, match="pass its path as `vectors`"):
            fetch_word_vectors("glove", "", MAX_TOKENS)
        monkeypatch.setattr(glove, "GLOVE_URL", f"{base_url}/glove.6B.zip")
        downloaded = fetch_word_vectors("glove", "", MAX_TOKENS)
        server.shutdown()

    assert downloaded.table.tolist() == [[0, 0], [1, 2], [3, -4]]
    assert fetch_word_vectors("glove", "", MAX_TOKENS).digest == downloaded.digest


def test_default_encoder_embeddings_are_semantic_with_100_dimensions():
    word_vectors = fetch_word_vectors("encoder", DEFAULT_ENCODER, MAX_TOKENS)
    wage, salary, river = word_vectors.embed(["wage", "salary", "river"])
    assert word_vectors.table.shape[1] == 100
    assert wage @ salary > 3 * abs(wage @ river)


def test_fetch_word_vectors_does_not_keep_html_page(tmp_path, empty_cache, monkeypatch):
    page = "<!DOCTYPE html>\n<title>Log in</title>\n"
    served_path, cached_path = tmp_path / "glove.6B.zip", empty_cache / "glove" / "glove.6B.zip"
    served_path.write_text(page)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/glove.6B.zip"
        monkeypatch.setattr(glove, "GLOVE_URL", url)
        with pytest.raises(InputError, match="did not return word vectors"):
            fetch_word_vectors("glove", "", MAX_TOKENS)
        assert not cached_path.exists()

        # An earlier release cached the page.
        cached_path.write_text(page)
        with zipfile.ZipFile(served_path, "w") as archive:
            archive.writestr("glove.6B.100d.txt", GLOVE_TEXT)
        assert fetch_word_vectors("glove", "", MAX_TOKENS).table.shape == (3, 2)
        server.shutdown()
