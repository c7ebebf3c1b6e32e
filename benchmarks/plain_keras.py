"""The baseline HDLTex++ in plain Keras: one model per parent, fixed padding and no pruning."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from hdlflow.features.word_vectors import WordVectors
from hdlflow.models import edges
from hdlflow.models.base import LabeledTexts
from hdlflow.models.hdltex.model import get_network_type
from hdlflow.models.networks import compute_weighted_loss, encode_targets
from hdlflow.taxonomy.hierarchy import Taxonomy

SEQUENCE_LENGTH = 500
BATCH_SIZE = 128


def build_network(network_type: str, embedding_table: np.ndarray, child_count: int) -> keras.Model:
    """Build the paper's "rnn" or "cnn", from padded token ids to one logit per child."""
    token_ids = keras.Input((SEQUENCE_LENGTH,), dtype="int32")
    embedding = layers.Embedding(*embedding_table.shape, weights=[embedding_table], trainable=False)
    vectors = embedding(token_ids)
    if network_type == "rnn":
        hidden = layers.GRU(100, dropout=0.25, recurrent_dropout=0.25)(vectors)
    else:
        branches = [layers.Conv1D(128, width, activation="relu")(vectors) for width in range(3, 8)]
        hidden = layers.Concatenate(axis=1)([layers.MaxPooling1D(5)(x) for x in branches])
        for pool_size in (5, 30):
            hidden = layers.Conv1D(128, 5, activation="relu")(hidden)
            hidden = layers.MaxPooling1D(pool_size)(hidden)
        hidden = layers.Dense(128, activation="relu")(layers.Flatten()(hidden))
    return keras.Model(token_ids, layers.Dense(child_count)(hidden))


class PlainKerasModel:
    """One separately compiled network for each parent. `network_types` has one type per level."""

    def __init__(
        self, taxonomy: Taxonomy, network_types: Sequence[str], word_vectors: WordVectors
    ) -> None:
        self._taxonomy = taxonomy
        self._network_types = network_types
        self._word_vectors = word_vectors
        # Row 0 is the padding vector.
        padding = np.zeros_like(word_vectors.table[:1])
        self._embedding_table = np.vstack([padding, word_vectors.table], dtype=np.float32)
        self._networks: dict[int, keras.Model] = {}

    def fit(self, train: LabeledTexts, epochs: int) -> None:
        """Train each parent's network on that parent's documents, with balanced class weights."""
        taxonomy = self._taxonomy
        token_ids = self._tokenize_and_pad(train.texts)
        counts = edges.count_edge_documents(taxonomy, train.y_true)
        self._fixed_logits = edges.compute_fixed_logits(*counts)
        for parent, child_edges in taxonomy.child_edges.items():
            is_trainable = self._fixed_logits[child_edges] == 0
            if not is_trainable.any():
                continue
            rows = edges.get_parent_rows(parent, train.y_true)
            y_true = train.y_true[np.ix_(rows, taxonomy.edges[child_edges, 1])]
            class_weights = edges.compute_class_weights(y_true.sum(axis=0), len(rows))
            targets = encode_targets(is_trainable, y_true, class_weights)
            network_type = get_network_type(parent, self._network_types, taxonomy)
            network = build_network(network_type, self._embedding_table, y_true.shape[1])
            network.compile(keras.optimizers.Adam(0.001), compute_weighted_loss)
            network.fit(token_ids[rows], targets, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
            self._networks[parent] = network

    def predict_scores(self, texts: Sequence[str]) -> np.ndarray:
        """Run every network on every text. Returns scores of shape `(n_documents, n_nodes)`."""
        token_ids = self._tokenize_and_pad(texts)
        logits = np.tile(self._fixed_logits, (len(texts), 1))
        for parent, network in self._networks.items():
            child_edges = self._taxonomy.child_edges[parent]
            logits[:, child_edges] += network.predict(token_ids, batch_size=BATCH_SIZE, verbose=0)
        return edges.compute_path_scores(self._taxonomy, np.asarray(keras.ops.sigmoid(logits)))

    def _tokenize_and_pad(self, texts: Sequence[str]) -> np.ndarray:
        token_ids = [ids + 1 for ids in self._word_vectors.tokenize(texts)]
        return keras.utils.pad_sequences(token_ids, SEQUENCE_LENGTH)
