"""An encoder that is only an embedding lookup, for corpora where a transformer takes hours."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from hdlflow.options import DEFAULT_ENCODER


def write_lookup_graph(directory: Path, table: np.ndarray) -> None:
    """Write onnx/model.onnx under `directory`, as in a Hugging Face Hub repository.

    The hidden state of a token is its row of `table`, of shape `(n_tokens, hidden_size)`.
    """
    (directory / "onnx").mkdir(parents=True)
    output_shape = [1, None, table.shape[1]]
    graph = helper.make_graph(
        [helper.make_node("Gather", ["word_embeddings", "input_ids"], ["last_hidden_state"])],
        "lookup",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, None])],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(table, "word_embeddings")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    save(model, directory / "onnx" / "model.onnx")


def write_lookup_encoder(directory: Path) -> None:
    """Write an encoder with the default encoder's tokenizer and hidden size, and random vectors."""
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(DEFAULT_ENCODER)
    shape = (config.vocab_size, config.hidden_size)
    write_lookup_graph(directory, np.random.default_rng(0).standard_normal(shape, np.float32))
    config.save_pretrained(directory)
    AutoTokenizer.from_pretrained(DEFAULT_ENCODER).save_pretrained(directory)
