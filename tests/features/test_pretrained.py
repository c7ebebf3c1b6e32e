"""Fetching and exporting pretrained encoders."""

import re
from functools import partial

import pytest
from huggingface_hub import hf_hub_download

from hdlflow.errors import InputError
from hdlflow.features.pretrained import fetch_encoder, select_hidden_layer
from hdlflow.io.storage import get_cache_root
from hdlflow.options import DEFAULT_ENCODER
from tests.support import toy
from tests.support.http import serve_status


def test_default_encoder_is_semantic_and_independent_of_batch():
    encoder = fetch_encoder(DEFAULT_ENCODER, max_tokens=128)
    texts = ["Central banks fight inflation", "Monetary policy and prices", "Pupils skip lessons"]

    query, related, unrelated = encoder.embed(texts)

    assert query @ related > 2 * query @ unrelated
    assert (encoder.embed(texts[:1]) == query).all()


def test_fetch_encoder_rejects_directory_without_config(tmp_path):
    with pytest.raises(InputError, match="Found no encoder"):
        fetch_encoder(str(tmp_path), max_tokens=128)


@pytest.fixture
def select_layer_on_hub(monkeypatch, tmp_path):
    """A function that selects the layer of a model on a hub with a fixed response."""
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)

    def select_layer(status, headers=None):
        with serve_status(status, headers) as server:
            download = partial(hf_hub_download, endpoint=server.url, cache_dir=tmp_path)
            monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
            return select_hidden_layer("owner/model")

    return select_layer


def test_hub_status_404_means_file_is_absent(select_layer_on_hub):
    assert select_layer_on_hub(404) == -2


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [(503, None, "status 503"), (403, {"X-Error-Code": "GatedRepo"}, "gated repository")],
)
def test_other_hub_status_is_error(select_layer_on_hub, status, headers, message):
    with pytest.raises(InputError, match=message):
        select_layer_on_hub(status, headers)


@pytest.mark.usefixtures("empty_cache")
def test_exported_encoder_outputs_penultimate_layer(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the export extra")
    from transformers import AutoTokenizer, BertConfig, BertModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = BertConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.2, **sizes)
    toy.write_tokenizer(tmp_path)
    model = BertModel(config).eval()
    model.save_pretrained(tmp_path)
    text = "the owl finds a new oak tree and a saw here"
    inputs = AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt")
    with torch.no_grad():
        hidden_states = model(**inputs, output_hidden_states=True).hidden_states
    layer_means = [states[0].mean(axis=0).numpy() for states in hidden_states]

    (vector,) = fetch_encoder(str(tmp_path), max_tokens=64).embed([text])

    assert vector == pytest.approx(layer_means[-2], abs=0.1)
    assert vector != pytest.approx(layer_means[-1], abs=0.1)

    (graph_path,) = (get_cache_root() / "encoders").glob("*.onnx")
    graph = graph_path.read_bytes()
    assert not re.search(rb"/(tmp|home|usr)/|site-packages", graph)
    graph_path.write_bytes(graph[:100])
    assert fetch_encoder(str(tmp_path), max_tokens=64).graph == graph


@pytest.mark.usefixtures("empty_cache")
def test_truncated_hub_file_is_downloaded_again(tmp_path, monkeypatch):
    path = tmp_path / "modules.json"

    def download(*_, force_download=False):
        if force_download or not path.exists():
            path.write_text("[]")
        return path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    select_hidden_layer("owner/model")
    path.write_text("[")
    select_hidden_layer("owner/model")
    assert path.read_text() == "[]"
