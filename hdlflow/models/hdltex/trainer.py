"""Train the paper's trees. Each (parent, network type) is trained once and then checkpointed."""

import itertools
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial

import numpy as np

from hdlflow.io.storage import compute_digest
from hdlflow.models import edges, networks
from hdlflow.models.base import LabeledTexts
from hdlflow.models.hdltex import model as hdltex
from hdlflow.models.hdltex.architectures import build_network
from hdlflow.models.hdltex.model import HdltexModel, NetworkGroup, NetworkInputs, NetworkVectorizer
from hdlflow.models.hdltex.node_trainer import NodeExamples, NodeTrainer
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.cluster import get_cluster_cpu_count
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.parallel import parallel_map
from hdlflow.taxonomy.hierarchy import Taxonomy

# Increment this when a change to the networks or their training invalidates checkpointed nodes.
_CHECKPOINT_VERSION = 1
# The fraction of the true labels that reach a layer whose subtrees are then pruned.
_PRUNING_QUANTILE = 0.1


@dataclass(frozen=True)
class HdltexFit:
    """A model, with its CPU time and network count by level, including checkpointed nodes."""

    model: HdltexModel
    seconds_by_level: dict[int, float]
    network_counts: dict[int, int]


@dataclass(frozen=True, repr=False)
class _NodeTask:
    """A picklable function from a parent to its checkpoint. Builds one trainer for each process."""

    taxonomy: Taxonomy
    splits: Sequence[tuple[NetworkInputs, np.ndarray]]
    create_trainer: Callable[[], NodeTrainer]
    weighted: bool
    epochs: int | None
    on_step: Callable[[], object] | None

    @cached_property
    def _trainer(self) -> NodeTrainer:
        return self.create_trainer()

    def __call__(self, parent: int) -> Arrays:
        start_time = time.process_time()
        children = self.taxonomy.edges[self.taxonomy.child_edges[parent], 1]
        examples = []
        for inputs, y_true in self.splits:
            rows = edges.get_parent_rows(parent, y_true)
            examples.append(NodeExamples(inputs, rows, y_true[np.ix_(rows, children)]))
        train, validation = examples
        weights = self._trainer.fit(train, validation, self.weighted, self.epochs, self.on_step)
        return {"weights": weights.astype(np.float16), "seconds": time.process_time() - start_time}


@dataclass(repr=False)
class HdltexTrainer:
    """Fits one model for each architecture, a tuple of network types by level.

    Architectures share the networks that they have in common. Trained networks are kept in the
    persistent "nodes" store of `checkpoints`. See `NodeTrainer.fit` for `weighted` and `epochs`.
    """

    taxonomy: Taxonomy
    train: LabeledTexts
    validation: LabeledTexts
    _: KW_ONLY
    weighted: bool
    epochs: int | None
    seed: int
    checkpoints: CheckpointStore

    def __post_init__(self) -> None:
        counts = edges.count_edge_documents(self.taxonomy, self.train.y_true)
        self._fixed_logits = edges.compute_fixed_logits(*counts)
        self._trainable_parents = [
            parent
            for parent, child_edges in self.taxonomy.child_edges.items()
            if (self._fixed_logits[child_edges] == 0).any()
        ]
        self._seconds: dict[tuple[str, int], float] = {}

    def fit(
        self, architectures: Sequence[tuple[str, ...]], vectorizers: Mapping[str, NetworkVectorizer]
    ) -> list[HdltexFit]:
        """Fit every architecture. `vectorizers` has the vectorizer of each network type.

        The returned models share an in-memory logit cache until `with_cache(False)`.
        """
        groups = {
            network_type: self.fit_group(network_type, vectorizer, architectures)
            for network_type, vectorizer in vectorizers.items()
        }
        return [self.build_model(architecture, groups) for architecture in architectures]

    def fit_group(
        self, name: str, vectorizer: NetworkVectorizer, architectures: Sequence[tuple[str, ...]]
    ) -> NetworkGroup:
        """Train or restore every network of the type `name` that one of `architectures` uses."""
        taxonomy, train, validation = self.taxonomy, self.train, self.validation
        settings = json.dumps([_CHECKPOINT_VERSION, name, self.weighted, self.epochs, self.seed])
        digests = [part.digest for part in (taxonomy, train, validation, vectorizer)]
        store = self.checkpoints.open_persistent("nodes", compute_digest(settings, *digests))
        row_counts = {
            parent: len(edges.get_parent_rows(parent, train.y_true))
            for parent in self._trainable_parents
            if name in {hdltex.get_network_type(parent, types, taxonomy) for types in architectures}
        }
        stored = {parent: store.read(str(parent)) for parent in row_counts}
        missing_parents = [parent for parent, arrays in stored.items() if arrays is None]

        datasets = train, validation
        splits = [(hdltex.build_inputs(vectorizer, data.texts), data.y_true) for data in datasets]
        example = splits[0][0].get_batch(np.arange(min(2, len(train))))
        input_shape = example.shape[1:] if name == "dnn" else (None, example.shape[2])
        output_count = max(span.stop - span.start for span in taxonomy.child_edges.values())
        with networks.seed_keras(self.seed):
            network = build_network(name, input_shape, output_count, serving=True)
        session, weight_indices = networks.export_parameterized_network(network, example)
        weight_order = np.concatenate([indices.ravel() for indices in weight_indices.values()])
        steps = itertools.count(1)

        def show_step() -> None:
            # The root alone can take minutes, during which the bar's count does not change.
            progress.set_postfix_str(f"step {next(steps):,}", refresh=False)
            progress.update(0)

        create_trainer = partial(NodeTrainer, name, input_shape, output_count, self.seed)
        on_step = None if get_cluster_cpu_count() else show_step
        task = _NodeTask(taxonomy, splits, create_trainer, self.weighted, self.epochs, on_step)
        weights, total = {}, sum(row_counts.values())
        with create_progress_bar(f"Training {name} nodes", total, "documents") as progress:
            results = parallel_map(task, missing_parents, max_threads=1, distributed=True)
            for parent, row_count in row_counts.items():
                arrays = stored.pop(parent)
                if arrays is None:
                    arrays = next(results)
                    store.write(str(parent), arrays)
                weights[parent] = arrays["weights"][weight_order]
                self._seconds[name, parent] = float(arrays["seconds"])
                progress.update(row_count)
        shapes = {key: list(indices.shape) for key, indices in weight_indices.items()}
        return NetworkGroup(name, vectorizer, session, shapes, weights, logit_cache={})

    def build_model(
        self, architecture: tuple[str, ...], groups: dict[str, NetworkGroup]
    ) -> HdltexFit:
        """Assemble one architecture, and fit its pruning thresholds on the validation data."""
        taxonomy = self.taxonomy
        groups = {network_type: groups[network_type] for network_type in architecture}
        thresholds = np.zeros(len(taxonomy), dtype=np.float32)
        model = HdltexModel(taxonomy, architecture, groups, self._fixed_logits, thresholds)

        def fit_layer_threshold(nodes: np.ndarray, scores: np.ndarray) -> np.ndarray:
            positive_scores = scores[self.validation.y_true[:, nodes] & (scores > 0)]
            if len(positive_scores):
                thresholds[nodes] = np.quantile(positive_scores, _PRUNING_QUANTILE)
            return model.select_expanded(nodes, scores)

        model.score_top_down(self.validation.texts, fit_layer_threshold)
        seconds_by_level: dict[int, float] = defaultdict(float)
        for parent in self._trainable_parents:
            name = hdltex.get_network_type(parent, architecture, taxonomy)
            seconds_by_level[taxonomy.get_child_level(parent)] += self._seconds[name, parent]
        network_counts = Counter(map(taxonomy.get_child_level, self._trainable_parents))
        return HdltexFit(model, dict(seconds_by_level), dict(network_counts))
