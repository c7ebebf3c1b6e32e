"""Resolve the `vectors` option to word vectors: a GloVe file, or an encoder's embedding table."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from hdlflow.errors import InputError
from hdlflow.features.pretrained import fetch_graph, fetch_tokenizer
from hdlflow.features.word_vectors import WordVectors
from hdlflow.io.remote import download_file
from hdlflow.io.storage import get_cache_directory

GLOVE_URL = "https://nlp.stanford.edu/data/glove.6B.zip"
DIMENSIONS = 100
# Approximately the standard deviation of GloVe, for which the paper's learning rate was chosen.
_GLOVE_STD = 0.5
_UNKNOWN_TOKEN = "[UNK]"
_WORD_PATTERN = re.compile(r"\w+")
_VECTOR_FILE_PATTERN = re.compile(r"(.*/)?[^./][^/]*\.(txt|vec)")


def fetch_word_vectors(source: str, encoder: str, max_tokens: int) -> WordVectors:
    """Load word vectors whose tokenizer truncates texts at `max_tokens` tokens.

    Args:
        source: "glove" to download GloVe, the path of a file in its format, or "encoder".
        encoder: The model whose input embeddings are used if `source` is "encoder".
        max_tokens: The maximum number of tokens per text.
    """
    if source == "encoder":
        return _extract_input_embeddings(encoder, max_tokens)
    path = Path(source).expanduser()
    if source != "glove" and not path.is_file():
        raise InputError(f"There is no file {path}. `vectors` must be encoder, glove or a file.")
    words, table = _fetch_glove() if source == "glove" else read_glove(path)
    token_ids = {word: row for row, word in enumerate([_UNKNOWN_TOKEN, *words])}
    tokenizer = Tokenizer(models.WordLevel(token_ids, _UNKNOWN_TOKEN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\W+"), "removed")
    tokenizer.enable_truncation(max_tokens)
    return WordVectors(tokenizer, np.vstack([np.zeros_like(table[:1]), table]))


def read_glove(path: Path) -> tuple[list[str], np.ndarray]:
    """Read lowercase words and their float16 vectors from a text file or a ZIP archive."""
    try:
        if not zipfile.is_zipfile(path):
            with path.open(encoding="utf-8-sig") as lines:
                return _parse_vectors(lines, path)
        with zipfile.ZipFile(path) as archive, archive.open(_select_member(archive, path)) as file:
            return _parse_vectors(io.TextIOWrapper(file, encoding="utf-8-sig"), path)
    except (UnicodeDecodeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not UTF-8 text or a valid ZIP file of it: {error}") from error


def _fetch_glove() -> tuple[list[str], np.ndarray]:
    """Read the cached download. An invalid file, such as a proxy's login page, is not kept."""
    directory = get_cache_directory("glove")
    hint = "download the file manually and pass its path as `vectors`"
    was_cached = (directory / GLOVE_URL.rpartition("/")[2]).exists()
    path = download_file(GLOVE_URL, directory, hint)
    try:
        return read_glove(path)
    except InputError:
        path.unlink()
        if was_cached:
            return _fetch_glove()
        raise InputError(
            f"{GLOVE_URL} did not return word vectors. Try again, or {hint}."
        ) from None


def _select_member(archive: zipfile.ZipFile, path: Path) -> str:
    """Return the name of the only text file, or of the one with `DIMENSIONS` dimensions."""
    names = list(filter(_VECTOR_FILE_PATTERN.fullmatch, archive.namelist()))
    matches = names if len(names) == 1 else [name for name in names if f".{DIMENSIONS}d." in name]
    if len(matches) != 1:
        raise InputError(f"{path} has {len(names)} text files. Extract one and pass its path.")
    return matches[0]


def _parse_vectors(lines: Iterable[str], path: Path) -> tuple[list[str], np.ndarray]:
    vectors: dict[str, np.ndarray] = {}
    size = 0
    for line_number, line in enumerate(lines, start=1):
        fields = [field for field in map(str.strip, line.replace("\t", " ").split(" ")) if field]
        # A word2vec text file starts with a header: the word count and the vector size.
        if not fields or (not size and len(fields) == 2 and all(map(str.isdigit, fields))):
            continue
        size = size or len(fields) - 1
        try:
            vector = np.array(fields[-size:], dtype=np.float32)
        except ValueError:
            vector = np.array([np.nan])
        if len(vector) != size or not (np.abs(vector) < np.finfo(np.float16).max).all():
            raise InputError(
                f"{path}, line {line_number}: expected a word and {size or 'one or more'} numbers "
                "within the float16 range."
            )
        # Files are sorted by frequency, so the most frequent capitalization of a word is kept.
        if _WORD_PATTERN.fullmatch(word := " ".join(fields[:-size]).lower()):
            vectors.setdefault(word, vector.astype(np.float16))
    if not vectors:
        raise InputError(f"{path} contains no word vectors.")
    return list(vectors), np.stack(list(vectors.values()))


def _extract_input_embeddings(encoder: str, max_tokens: int) -> WordVectors:
    """Project the encoder's input embeddings onto their first `DIMENSIONS` principal components."""
    import onnx

    tensors = onnx.load(fetch_graph(encoder)).graph.initializer
    tokenizer = fetch_tokenizer(encoder, max_tokens)
    tokenizer.post_processor = None
    tables = [t for t in tensors if len(t.dims) == 2 and t.dims[0] >= tokenizer.get_vocab_size()]
    candidates = [table for table in tables if "word_embeddings" in table.name] or tables
    if not candidates:
        raise InputError(f"Found no token embedding table in {encoder}.")
    # Centering and scaling also undo the quantization of the table.
    table = onnx.numpy_helper.to_array(candidates[0]).astype(np.float64)
    table -= table.mean(axis=0)
    components = np.linalg.eigh(table.T @ table).eigenvectors[:, ::-1][:, :DIMENSIONS]
    projected = table @ (components * np.sign(components.sum(axis=0)))
    projected *= _GLOVE_STD / projected.std()
    projected[list(tokenizer.get_added_tokens_decoder())] = 0
    return WordVectors(tokenizer, projected.astype(np.float16))
