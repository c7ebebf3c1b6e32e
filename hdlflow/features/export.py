"""Export a PyTorch encoder as an 8-bit ONNX graph. This module needs the `export` extra."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel
from transformers.utils.logging import EmptyTqdm, set_tqdm_hook

from hdlflow.errors import InputError
from hdlflow.runtime.console import suppress_logging


class _HiddenStates(torch.nn.Module):
    """Returns the hidden states of one layer. The exported graph omits the layers above it."""

    def __init__(self, model: torch.nn.Module, layer: int) -> None:
        super().__init__()
        self.model, self.layer = model, layer

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, output_hidden_states=True).hidden_states[self.layer]


class _TokenScaledLinear(torch.nn.Module):
    """A linear layer that divides each token's input by its maximum, and rescales the output.

    Dynamic quantization uses one scale per text, and in a feed-forward block a few tokens have
    much larger activations than the others.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        scales = states.amax(dim=-1, keepdim=True).clamp(min=1)
        outputs = torch.nn.functional.linear(states * scales.reciprocal(), self.weight) * scales
        return outputs if self.bias is None else outputs + self.bias


def load_weights(source: str) -> torch.nn.Module:
    """Load a float32 model from safetensors, without running remote code or showing progress."""
    previous_hook = set_tqdm_hook(lambda _, args, kwargs: EmptyTqdm(*args, **kwargs))
    try:
        with _translate_errors(source):
            return AutoModel.from_pretrained(
                str(Path(source).expanduser()),
                attn_implementation="eager",
                dtype=torch.float32,
                trust_remote_code=False,
                use_safetensors=True,
            )
    finally:
        set_tqdm_hook(previous_hook)


def export_encoder(model: torch.nn.Module, layer: int, graph_path: Path) -> None:
    """Write a quantized graph that outputs the hidden states of `layer`.

    Modifies `model` in place, and leaves a float32 graph in the directory of `graph_path`.
    """
    float32_path = graph_path.with_suffix(".float32.onnx")
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear) and module.in_features > module.out_features:
            model.set_submodule(name, _TokenScaledLinear(module))
    with _translate_errors(model.name_or_path), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _HiddenStates(model, layer).eval(),
            (torch.full((1, 8), 5),),
            float32_path,
            input_names=["input_ids"],
            output_names=["last_hidden_state"],
            # The axis name is stored in the graph, and is therefore part of the encoder's digest.
            dynamic_axes={"input_ids": {1: "pieces"}},
            dynamo=False,
        )
    # The quantizer calls `logging.warning`, which configures the root logger if it has no handler.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        with suppress_logging(logging.root.name):
            # 7-bit weights (`reduce_range`) cannot overflow on CPUs without 8-bit dot products.
            quantize_dynamic(float32_path, graph_path, per_channel=True, reduce_range=True)
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def _translate_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{source} cannot be used as a text encoder: {error}") from error
