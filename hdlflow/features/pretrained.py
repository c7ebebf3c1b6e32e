"""Fetch a pretrained encoder from the Hugging Face Hub, or from a directory with that layout."""

import logging
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer

from hdlflow.errors import InputError
from hdlflow.features.encoder import Encoder
from hdlflow.io.storage import (
    compute_digest,
    compute_file_digest,
    ensure_cached_file,
    get_cache_directory,
    record_checksum,
    verify_checksum,
)
from hdlflow.options import DEFAULT_ENCODER
from hdlflow.runtime.onnx_session import OnnxSession

logger = logging.getLogger(__name__)

_GRAPH_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx")
_HIDDEN_STATE_OUTPUTS = ("last_hidden_state", "token_embeddings")
_WEIGHTS_FILE = "model.safetensors"
# The default encoder is published only as ONNX. This model has its PyTorch weights.
_DEFAULT_WEIGHTS = "sentence-transformers/all-MiniLM-L6-v2"


def fetch_encoder(source: str, max_tokens: int, max_windows: int = 1) -> Encoder:
    """Return an encoder, without a vector cache, for windows of at most `max_tokens` tokens."""
    graph = fetch_graph(source).read_bytes()
    return Encoder(graph, fetch_tokenizer(source, max_tokens), max_windows)


def fetch_tokenizer(source: str, max_tokens: int) -> Tokenizer:
    """Return a tokenizer that truncates at `max_tokens`, or at the model's limit if it is lower."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(_expand_user(source), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the tokenizer of {source}: {error}") from error
    backend: Tokenizer = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(min(max_tokens, tokenizer.model_max_length))
    return backend


def fetch_graph(source: str) -> Path:
    """Return the path of the published ONNX graph, or of one exported from the weights."""
    if _fetch_file(source, "config.json") is None:
        raise InputError(
            f"Found no encoder at {source!r}. `encoder` must be a directory with a config.json, or "
            "the name of a model on the Hugging Face Hub. A private model requires HF_TOKEN."
        )
    for name in _GRAPH_FILES:
        graph_path = _fetch_file(source, name)
        if graph_path and OnnxSession(graph_path).output_names[0] in _HIDDEN_STATE_OUTPUTS:
            return graph_path
    _require_torch(f"{source} has no ONNX encoder, and exporting one")
    weights_path = _fetch_file(source, _WEIGHTS_FILE)
    if weights_path is None:
        raise InputError(f"{source} has neither {_GRAPH_FILES[1]} nor {_WEIGHTS_FILE}.")
    layer = select_hidden_layer(source)
    cache_key = compute_digest(compute_file_digest(weights_path), str(layer))

    def export_graph(path: Path) -> None:
        from hdlflow.features.export import export_encoder, load_weights

        logger.info(f"Exporting {source} to ONNX. The result will be cached.")
        export_encoder(load_weights(source), layer, path)

    return ensure_cached_file(get_cache_directory("encoders") / f"{cache_key}.onnx", export_graph)


def select_hidden_layer(source: str) -> int:
    """Return the index of the layer to pool: -1 for a sentence encoder, otherwise -2.

    The last layer of other models is specialized for the pretraining task, not for semantics.
    """
    return -1 if _fetch_file(source, "modules.json") else -2


def resolve_trainable_weights(source: str) -> str:
    """Return the name or directory of the model that has the PyTorch weights of `source`."""
    _require_torch("Fine-tuning")
    source = _DEFAULT_WEIGHTS if source == DEFAULT_ENCODER else source
    if _fetch_file(source, _WEIGHTS_FILE) is None:
        raise InputError(f"Fine-tuning needs a {_WEIGHTS_FILE}, and found none at {source!r}.")
    return source


def _require_torch(action: str) -> None:
    if find_spec("torch") is None:
        raise InputError(
            f"{action} needs PyTorch. In hdlflow's checkout, install the `export` extra: "
            "pip install '.[export]'"
        )


def _expand_user(source: str) -> str:
    return str(Path(source).expanduser())


def _fetch_file(source: str, name: str) -> Path | None:
    """Return the local path of a file of the model, or None if the model has no such file.

    Any failure other than a 404 is an error, because the files that exist select the graph and
    the layer.
    """
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    directory = Path(source).expanduser()
    if directory.is_dir():
        return directory / name if (directory / name).is_file() else None
    try:
        path = Path(hf_hub_download(source, name))
    except errors.GatedRepoError:
        raise InputError(
            f"{source} is a gated repository. Request access on its Hugging Face page, and set "
            "HF_TOKEN."
        ) from None
    except errors.HFValidationError, errors.RepositoryNotFoundError:
        return None
    # The hub's client raises its own, its HTTP library's and built-in exceptions.
    except Exception as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        # The cache also records earlier 404 responses. In offline mode it is the whole model.
        cached = try_to_load_from_cache(source, name)
        if isinstance(cached, str):
            return Path(cached)
        status = getattr(response, "status_code", None)
        if status == HTTPStatus.NOT_FOUND or cached is not None or is_offline_mode():
            return None
        cause = f"status {status}" if status else "no connection"
        raise InputError(
            f"Cannot fetch {name} of {source} from the Hugging Face Hub ({cause}). Try again, or "
            "pass a local directory as `encoder`."
        ) from error
    # The Hub's cache never checks a file again after downloading it.
    is_intact = verify_checksum(path)
    if is_intact is False:
        try:
            hf_hub_download(source, name, force_download=True)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is corrupt, and cannot be downloaded again.") from error
    if not is_intact:
        record_checksum(path)
    return path
