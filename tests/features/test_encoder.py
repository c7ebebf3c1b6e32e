"""Pooling, windows and caching of the encoder."""

import pickle

import numpy as np
import pytest

from hdlflow.features.encoder import BATCH_SIZE, CachedEncoder, Encoder, VectorCache
from hdlflow.features.pretrained import fetch_encoder
from tests.support import toy

HIDDEN_SIZE = 32
SPECIAL_TOKEN_VALUE = 0.1


def build_hidden_states(window_count):
    """Return the toy encoder's states for windows of [CLS], two filler words and [SEP]."""
    special_states = np.full((2 * window_count, HIDDEN_SIZE), SPECIAL_TOKEN_VALUE)
    return np.vstack([special_states, toy.generate_word_vectors(HIDDEN_SIZE)[: 2 * window_count]])


@pytest.mark.parametrize(("pooling", "reduce"), [("avg", np.mean), ("max", np.max)])
def test_embed_pools_states_of_first_window(toy_corpus, pooling, reduce):
    encoder = fetch_encoder(toy_corpus.encoder, max_tokens=4)
    (vector,) = encoder.embed(["The of and this"], pooling)
    assert vector == pytest.approx(reduce(build_hidden_states(1), axis=0), abs=1e-6)


def test_embed_accepts_empty_input(toy_corpus):
    assert fetch_encoder(toy_corpus.encoder, max_tokens=4).embed([]).shape == (0, HIDDEN_SIZE)


def test_embed_uses_max_windows_after_reload(toy_corpus, tmp_path):
    fetch_encoder(toy_corpus.encoder, max_tokens=4, max_windows=2).save(tmp_path)
    (vector,) = Encoder.load(tmp_path).embed(["The of and this study"])
    assert vector == pytest.approx(build_hidden_states(2).mean(axis=0), abs=1e-6)


@pytest.mark.usefixtures("empty_cache")
def test_cached_encoder_resumes_after_interrupt(toy_corpus, monkeypatch):
    encoder = fetch_encoder(toy_corpus.encoder, max_tokens=64)
    texts = toy.generate_documents()["text"].tolist()
    expected = encoder.embed(texts, "max")
    encode_batch, batch_sizes = Encoder.encode_batch, []

    def interrupt_second_batch(self, batch):
        batch_sizes.append(len(batch))
        if len(batch_sizes) == 2:
            raise KeyboardInterrupt
        return encode_batch(self, batch)

    monkeypatch.setattr(Encoder, "encode_batch", interrupt_second_batch)
    with pytest.raises(KeyboardInterrupt):
        encoder.with_cache(True).embed(texts, "avg")

    assert (encoder.with_cache(True).embed(texts[::-1], "max") == expected[::-1]).all()
    remainder = len(texts) - BATCH_SIZE
    assert batch_sizes == [BATCH_SIZE, remainder, remainder]


@pytest.mark.usefixtures("empty_cache")
def test_cache_is_separate_for_each_window_size(toy_corpus):
    truncated, complete = (
        fetch_encoder(toy_corpus.encoder, max_tokens).with_cache(True).embed(["owl saw"])
        for max_tokens in (3, 4)
    )
    assert (truncated != complete).any()


def test_with_cache_returns_self_if_unchanged(toy_corpus):
    encoder = fetch_encoder(toy_corpus.encoder, max_tokens=4)
    cached = encoder.with_cache(True)
    assert encoder.with_cache(False) is encoder
    assert cached.with_cache(True) is cached
    assert type(cached.with_cache(False)) is Encoder


def test_with_graph_keeps_caching(toy_corpus, tmp_path):
    encoder = fetch_encoder(toy_corpus.encoder, max_tokens=4).with_cache(True)
    encoder.save(tmp_path)
    copy = encoder.with_graph((tmp_path / "encoder.onnx").read_bytes())
    assert isinstance(copy, CachedEncoder)
    assert copy.digest == encoder.digest


def test_encoder_survives_pickling(toy_corpus):
    encoder = fetch_encoder(toy_corpus.encoder, max_tokens=4)
    restored = pickle.loads(pickle.dumps(encoder))
    assert restored.digest == encoder.digest
    assert (restored.embed(["owl saw oak"]) == encoder.embed(["owl saw oak"])).all()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:100],
        lambda content: content[: len(content) // 2],
        lambda content: content[:-100],
        lambda content: b"<html>" + content,
        lambda content: content.replace(b"vector BLOB", b"vectoz BLOB"),
        lambda content: content.replace(b"CREATE", b"\xffREATE"),
        lambda content: content.replace(np.float32(7).tobytes(), bytes(4)),
    ],
    ids=["header only", "half", "last page", "not SQLite", "column", "schema", "values"],
)
def test_vector_cache_recomputes_corrupt_content(empty_cache, corrupt):
    texts = [str(number) for number in range(20)]

    def encode(batch):
        return np.array([[int(text)] * 256 for text in batch], np.float32)

    cache = VectorCache("digest")
    cache.get_or_compute(texts, encode)
    path = empty_cache / "vectors" / "digest.sqlite"
    path.write_bytes(corrupt(path.read_bytes()))

    assert (cache.get_or_compute(texts, encode) == encode(texts)).all()
    assert (cache.get_or_compute(texts, pytest.fail) == encode(texts)).all()
