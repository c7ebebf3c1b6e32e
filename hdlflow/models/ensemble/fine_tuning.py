"""Fine-tune an encoder on labeled documents. This module needs the `export` extra."""

import io
import math
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch.nn import Module, functional

from hdlflow.features.encoder import Encoder, tokenize_texts
from hdlflow.features.export import export_encoder, load_weights
from hdlflow.features.pretrained import select_hidden_layer
from hdlflow.models.base import LabeledTexts
from hdlflow.models.edges import find_partial_label_nodes
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.console import create_progress_bar
from hdlflow.taxonomy.hierarchy import Taxonomy

BATCH_SIZE = 32
# Divided by the hidden size, this is the encoder's learning rate: 1e-4 for MiniLM, 5e-5 for BERT.
LEARNING_RATE_SCALE = 0.04
HEAD_LEARNING_RATE = 1e-3
WARMUP_FRACTION = 0.1
_PROBE_STEPS = 400
_PROBE_BATCH_SIZE = 256
_PROBE_LEARNING_RATE = 0.005
_LOGIT_SCALE = 10
_BATCHES_PER_BUCKET = 16


class _ClassificationHead(Module):
    """A node's weights start as its name's embedding, which keeps names comparable with texts."""

    def __init__(self, name_vectors: np.ndarray, center: np.ndarray, priors: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("center", torch.tensor(center))
        self.weights = torch.nn.Parameter(functional.normalize(torch.tensor(name_vectors - center)))
        self.biases = torch.nn.Parameter(torch.tensor(priors, dtype=torch.float32).logit(1e-5))

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        unit_vectors = functional.normalize(embeddings - self.center)
        return _LOGIT_SCALE * unit_vectors @ self.weights.T + self.biases


@dataclass(frozen=True, repr=False)
class FineTuner:
    """Fine-tunes the pretrained `encoder` on `examples`, with a checkpoint after each epoch."""

    taxonomy: Taxonomy
    examples: LabeledTexts
    encoder: Encoder
    seed: int
    checkpoints: CheckpointStore

    def fit(self, source: str, epochs: int) -> Encoder:
        """Return the fine-tuned encoder. `source` holds the PyTorch weights of `encoder`."""

        def compute_graph() -> Arrays:
            torch.manual_seed(self.seed)
            model, layer = load_weights(source), select_hidden_layer(source)
            self._train(model, layer, self._fit_linear_probe(), epochs)
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "encoder.onnx")
                export_encoder(model.cpu(), layer, path)
                return {"graph": np.fromfile(path, np.uint8)}

        # Restores PyTorch's global RNG state afterward.
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            graph = self.checkpoints.get_or_compute("fine-tuned", compute_graph)["graph"]
        return self.encoder.with_graph(graph.tobytes())

    def _fit_linear_probe(self) -> _ClassificationHead:
        """Fit the head on frozen embeddings. An untrained head would distort the encoder."""
        embeddings = self.encoder.embed(self.examples.texts)
        names = list(map(self.taxonomy.get_name_with_parents, range(len(self.taxonomy))))
        priors = self.examples.y_true.mean(axis=0)
        head = _ClassificationHead(self.encoder.embed(names), embeddings.mean(axis=0), priors)
        optimizer = torch.optim.Adam(head.parameters(), _PROBE_LEARNING_RATE)
        rng = np.random.default_rng(self.seed)
        for rows in rng.integers(len(embeddings), size=(_PROBE_STEPS, _PROBE_BATCH_SIZE)):
            optimizer.zero_grad()
            self._compute_loss(head(torch.tensor(embeddings[rows])), rows).backward()
            optimizer.step()
        return head

    def _train(self, model: Module, layer: int, head: _ClassificationHead, epochs: int) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        modules = torch.nn.ModuleList([model, head]).to(device).train()
        # The token embeddings are half of a small encoder, and few of their rows would be updated.
        model.get_input_embeddings().requires_grad_(False)
        peak_rates = LEARNING_RATE_SCALE / head.weights.shape[1], HEAD_LEARNING_RATE
        parameter_groups = [{"params": module.parameters()} for module in modules]
        optimizer = torch.optim.AdamW(parameter_groups, fused=True)
        token_ids = tokenize_texts(self.encoder.tokenizer, self.examples.texts)
        steps = math.ceil(len(token_ids) / BATCH_SIZE)

        def get_state() -> Arrays:
            buffer = io.BytesIO()
            torch.save([modules.state_dict(), optimizer.state_dict()], buffer)
            return {"state_dicts": np.frombuffer(buffer.getbuffer(), np.uint8)}

        def set_state(arrays: Arrays) -> None:
            buffer = io.BytesIO(arrays["state_dicts"].tobytes())
            module_state, optimizer_state = torch.load(buffer, "cpu", weights_only=True)
            modules.load_state_dict(module_state)
            optimizer.load_state_dict(optimizer_state)

        with create_progress_bar("Fine-tuning", epochs * steps, "steps") as progress:
            for epoch in self.checkpoints.iter_epochs("tuning", epochs, get_state, set_state):
                rng = np.random.default_rng([self.seed, epoch])
                torch.manual_seed(int(rng.integers(2**31)))
                progress.n = epoch * steps
                for step, rows in enumerate(_sample_batches(token_ids, rng), start=epoch * steps):
                    elapsed = (step + 0.5) / (epochs * steps)
                    factor = min(elapsed / WARMUP_FRACTION, (1 - elapsed) / (1 - WARMUP_FRACTION))
                    for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                        group["lr"] = peak_rate * factor
                    embeddings = _embed(model, layer, [token_ids[row] for row in rows], device)
                    optimizer.zero_grad()
                    self._compute_loss(head(embeddings), rows).backward()
                    torch.nn.utils.clip_grad_norm_(modules.parameters(), 1)
                    optimizer.step()
                    progress.update()

    def _compute_loss(self, logits: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Compute binary cross-entropy, ignoring the descendants of partial labels."""
        y_true = self.examples.y_true[rows]
        in_subtree = sparse.csr_array(self._partial_nodes[rows]) @ self.taxonomy.ancestor_matrix.T
        targets, mask = logits.new_tensor(y_true), logits.new_tensor(y_true | ~in_subtree.toarray())
        loss = functional.binary_cross_entropy_with_logits(logits, targets, mask, reduction="sum")
        return loss / len(rows)

    @cached_property
    def _partial_nodes(self) -> np.ndarray:
        return find_partial_label_nodes(self.taxonomy, self.examples.y_true)


def _sample_batches(token_ids: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffle the rows into batches of texts of similar length, which need little padding."""
    order = rng.permutation(len(token_ids))
    lengths = np.array([len(token_ids[row]) for row in order])
    buckets = np.arange(len(order)) // (BATCH_SIZE * _BATCHES_PER_BUCKET)
    order = order[np.lexsort([lengths, buckets])]
    starts = rng.permutation(np.arange(0, len(order), BATCH_SIZE))
    return [order[start : start + BATCH_SIZE] for start in starts]


def _embed(model: Module, layer: int, token_ids: list[np.ndarray], device: str) -> torch.Tensor:
    """Return each text's mean hidden state in `layer`, of shape (n_texts, hidden_size)."""
    sequences = [torch.tensor(ids, dtype=torch.long) for ids in token_ids]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1).to(device)
    mask = ids >= 0
    # A CPU without these instructions is slower in bfloat16.
    use_bfloat16 = device == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
        outputs = model(input_ids=ids * mask, attention_mask=mask.long(), output_hidden_states=True)
    return (outputs.hidden_states[layer].float() * mask[..., None]).sum(1) / mask.sum(1, True)
