"""A frozen transformer encoder on ONNX Runtime, and the disk cache of its vectors."""

import sqlite3
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from tokenizers import Tokenizer

from hdlflow.io.storage import compute_digest, get_cache_directory, read_json, write_json
from hdlflow.runtime.cluster import get_cluster_cpu_count
from hdlflow.runtime.onnx_session import OnnxSession
from hdlflow.runtime.parallel import compute_in_batches, iter_batches, parallel_map

_LOCK_TIMEOUT_SECONDS = 60
# SQLite does not detect a corrupt value. Vectors that earlier releases cached have no checksum.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS checksums (key TEXT PRIMARY KEY, checksum INTEGER) WITHOUT ROWID;
"""
# A corrupt schema or header can also cause the generic error.
_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
# The number of texts in one task of a Ray worker.
BATCH_SIZE = 256
# The cache accepts at most 32,766 texts in one query.
_MAX_BATCHES_PER_QUERY = 127
_TOKENIZER_BATCH_SIZE = 1024
# No window averages more characters per token, so the rest of a text need not be tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
_GRAPH_FILE = "encoder.onnx"
_TOKENIZER_FILE = "tokenizer.json"
_SETTINGS_FILE = "encoder.json"


class VectorCache:
    """One SQLite file per encoder. Every call commits, so an interrupted job keeps its results."""

    def __init__(self, encoder_digest: str) -> None:
        self._path = get_cache_directory("vectors") / f"{encoder_digest}.sqlite"

    def get_or_compute(
        self, texts: Sequence[str], encode: Callable[[Sequence[str]], np.ndarray]
    ) -> np.ndarray:
        """Return one float32 vector per text, and call `encode` for those that are not cached.

        SQLite's limit on query parameters allows at most 32,766 texts per call. A corrupt vector
        is computed again, and a corrupt file is replaced.
        """
        try:
            try:
                return self._query_and_fill(texts, encode)
            # The message about a corrupt schema quotes it, and may not be valid UTF-8.
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
                if not name.startswith(_CORRUPTION_ERRORS):
                    raise
                self._path.unlink(missing_ok=True)
                return self._query_and_fill(texts, encode)
        except sqlite3.DatabaseError as error:
            raise OSError(f"Cannot use the cache {self._path}: {error}") from error

    def _query_and_fill(
        self, texts: Sequence[str], encode: Callable[[Sequence[str]], np.ndarray]
    ) -> np.ndarray:
        keys = [compute_digest(text) for text in texts]
        query = (
            "SELECT key, vector, checksum FROM vectors LEFT JOIN checksums USING (key) "
            f"WHERE typeof(vector) = 'blob' AND key IN ({','.join('?' * len(keys))})"
        )
        with closing(sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)) as db, db:
            db.executescript(_SCHEMA)
            rows = db.execute(query, keys)
            blobs = {key: blob for key, blob, crc in rows if crc in (None, zlib.crc32(blob))}
            missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in blobs}
            if missing:
                vectors = encode(list(missing.values()))
                new_blobs = dict(zip(missing, map(np.ndarray.tobytes, vectors), strict=True))
                checksums = [(key, zlib.crc32(blob)) for key, blob in new_blobs.items()]
                db.executemany("REPLACE INTO vectors VALUES (?, ?)", new_blobs.items())
                db.executemany("REPLACE INTO checksums VALUES (?, ?)", checksums)
                blobs |= new_blobs
        return np.stack([np.frombuffer(blobs[key], dtype=np.float32) for key in keys])


class Encoder:
    """Embeds a text by pooling the hidden states of its tokens.

    Each text runs separately on one core. This avoids padding, and it makes a vector independent
    of the other texts, because a quantized graph scales a batch as a whole.

    Args:
        graph: A serialized ONNX graph whose first output is the hidden states.
        tokenizer: A tokenizer with truncation enabled. Its maximum length is the window size.
        max_windows: The maximum number of consecutive windows to encode per text.
        session: An existing session for `graph` to reuse.
    """

    requirements: ClassVar[tuple[str, ...]] = ("onnxruntime", "tokenizers")

    def __init__(
        self,
        graph: bytes,
        tokenizer: Tokenizer,
        max_windows: int = 1,
        session: OnnxSession | None = None,
    ) -> None:
        self.graph = graph
        self._session = session or OnnxSession(graph)
        self.tokenizer = tokenizer
        self.max_windows = max_windows

    @cached_property
    def digest(self) -> str:
        """A hash of everything that determines the vectors. It is the name of the cache file."""
        return compute_digest(self.graph, self.tokenizer.to_str(), str(self.max_windows))

    def with_graph(self, graph: bytes) -> Self:
        """Return an encoder with another graph, and the same tokenizer, windows and caching."""
        return type(self)(graph, self.tokenizer, self.max_windows)

    def with_cache(self, enabled: bool) -> Encoder:
        """Return an encoder that shares this session, and does or does not cache on disk."""
        encoder_class = CachedEncoder if enabled else Encoder
        if type(self) is encoder_class:
            return self
        encoder = encoder_class(self.graph, self.tokenizer, self.max_windows, self._session)
        encoder.digest = self.digest  # Avoids hashing the graph again.
        return encoder

    def embed(self, texts: Sequence[str], pooling: str = "avg") -> np.ndarray:
        """Return the "avg" or "max" of the hidden states, of shape `(n_documents, hidden_size)`."""
        if not len(texts):
            # Only the graph's output reveals the hidden size.
            return self.embed(["text"])[:0]

        def embed_rows(rows: slice) -> np.ndarray:
            means, maxima = np.hsplit(self._encode_texts(texts[rows]), 2)
            return maxima if pooling == "max" else means

        batch_count = min(max(2 * get_cluster_cpu_count(), 1), _MAX_BATCHES_PER_QUERY)
        return compute_in_batches(
            embed_rows, len(texts), batch_size=BATCH_SIZE * batch_count, description="Encoding"
        )

    def _encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Run `encode_batch` on each batch, on the Ray cluster if one is connected."""
        batches = [texts[rows] for rows in iter_batches(len(texts), BATCH_SIZE)]
        results = parallel_map(self.encode_batch, batches, max_threads=1, distributed=True)
        return np.concatenate(list(results))

    def encode_batch(self, texts: Sequence[str]) -> np.ndarray:
        """Encode `texts` on all local cores, into shape `(n_documents, 2 * hidden_size)`."""
        documents = _tokenize_windows(self.tokenizer, texts, self.max_windows)
        return np.stack(list(parallel_map(self.encode_document, documents)))

    def encode_document(self, windows: list[np.ndarray]) -> np.ndarray:
        """Return the concatenated mean and maximum of the hidden states of all `windows`."""
        states = np.concatenate([self._compute_hidden_states(window) for window in windows])
        return np.concatenate([states.mean(axis=0), states.max(axis=0)], dtype=np.float32)

    def _compute_hidden_states(self, token_ids: np.ndarray) -> np.ndarray:
        input_ids = token_ids[None].astype(np.int64)
        feed = {
            "input_ids": input_ids,
            "attention_mask": np.ones_like(input_ids),
            "token_type_ids": np.zeros_like(input_ids),
        }
        return self._session.run({name: feed[name] for name in self._session.input_names})[0]

    def save(self, directory: Path) -> None:
        """Write the graph, the tokenizer and `max_windows` to `directory`."""
        (directory / _GRAPH_FILE).write_bytes(self.graph)
        (directory / _TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")
        write_json(directory / _SETTINGS_FILE, {"windows": self.max_windows})

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read an encoder that `save` wrote."""
        max_windows = read_json(directory / _SETTINGS_FILE)["windows"]
        tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
        return cls((directory / _GRAPH_FILE).read_bytes(), tokenizer, max_windows)


class CachedEncoder(Encoder):
    """An encoder that stores both poolings of each text in a `VectorCache` as it computes them."""

    def _encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        return VectorCache(self.digest).get_or_compute(texts, super()._encode_texts)


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[np.ndarray]:
    """Return the token ids of each text, truncated to the maximum length of `tokenizer`."""
    return [windows[0] for windows in _tokenize_windows(tokenizer, texts, max_windows=1)]


def _tokenize_windows(
    tokenizer: Tokenizer, texts: Sequence[str], max_windows: int
) -> list[list[np.ndarray]]:
    """Return the token ids of each text, in at most `max_windows` consecutive windows."""
    assert tokenizer.truncation is not None
    max_characters = max_windows * tokenizer.truncation["max_length"] * _MAX_CHARACTERS_PER_TOKEN
    documents = []
    for rows in iter_batches(len(texts), _TOKENIZER_BATCH_SIZE):
        for first in tokenizer.encode_batch_fast([text[:max_characters] for text in texts[rows]]):
            windows = [first, *first.overflowing[: max_windows - 1]] if max_windows > 1 else [first]
            documents.append([np.array(window.ids, np.int32) for window in windows])
    return documents
