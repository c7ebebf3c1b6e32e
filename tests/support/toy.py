"""A small synthetic corpus to train on: a DAG, documents, word vectors and an encoder."""

import json
from collections import Counter

import numpy as np
import pandas as pd

from hdlflow.taxonomy.hierarchy import Taxonomy

EDGES = [
    *((node, "") for node in ("animal", "plant", "tool")),
    *((child, "animal") for child in ("bird", "fish", "unicorn")),
    *((child, "bird") for child in ("owl", "duck", "flyingfish")),
    *((child, "fish") for child in ("trout", "flyingfish")),
    *((child, "plant") for child in ("tree", "herb")),
    *((child, "tree") for child in ("oak", "pine")),
    ("mint", "herb"),
    *((child, "tool") for child in ("hammer", "saw")),
]
ROWS = [(node, parent, node.title()) for node, parent in EDGES]
TAXONOMY = Taxonomy(ROWS)
# flyingfish has two parents, mint is an only child, and tree is an inner node. No document has
# unicorn, and only a test document has pine.
LABELS = ["owl", "duck", "flyingfish", "trout", "oak", "tree", "mint", "hammer", "saw"]
FILLER_WORDS = "the of and this study shows that we find new results about many things here".split()  # noqa: SIM905
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
DOCUMENT_COUNT = 300


def get_node_words(node):
    """Return the three words that indicate `node`."""
    return [f"{node}{suffix}" for suffix in ("", "like", "ness")]


VOCABULARY = FILLER_WORDS + [word for node in TAXONOMY.ids for word in get_node_words(node)]


def generate_text(labels, rng):
    """Shuffle words of `labels`, words of their ancestors and filler words into a text."""
    nodes = [TAXONOMY.ids[index] for index in np.flatnonzero(TAXONOMY.encode([labels])[0])]
    words = [word for node in nodes + 2 * labels for word in rng.choice(get_node_words(node), 2)]
    return " ".join(rng.permutation([*words, *rng.choice(FILLER_WORDS, 6)]))


def generate_documents(count=DOCUMENT_COUNT):
    """Return a table of id, text, labels and split. A smaller table is a prefix of a larger one."""
    rng = np.random.default_rng(0)
    label_lists = [
        sorted({*map(str, rng.choice(LABELS, 2 if index % 7 == 0 else 1))})
        for index in range(DOCUMENT_COUNT)
    ]
    label_lists[-1] = ["pine"]
    texts = [generate_text(labels, rng) for labels in label_lists]
    while len(label_lists) < count:
        label_lists.append([str(rng.choice(LABELS))])
        texts.append(generate_text(label_lists[-1], rng))
    splits = ["train", "train", "train", "validation", "test"]
    return pd.DataFrame(
        {
            "id": [f"d{index}" for index in range(count)],
            "text": texts[:count],
            "labels": label_lists[:count],
            "split": [splits[index % len(splits)] for index in range(count)],
        }
    )


def corrupt_labels(documents):
    """Return `documents` with wrong labels on most training rows, to train a worse model."""
    is_corrupted = (documents["split"] == "train") & (documents.index % 3 > 0)
    shifted_labels = pd.Series(np.roll(documents["labels"], 7))
    return documents.assign(labels=documents["labels"].mask(is_corrupted, shifted_labels))


def to_sparse_features(texts):
    """Convert texts to LSHTC's `index:count` notation."""
    counters = (Counter(map(VOCABULARY.index, text.split())) for text in texts)
    return [
        " ".join(f"{index}:{count}" for index, count in sorted(counter.items()))
        for counter in counters
    ]


def write_lshtc(documents, path):
    """Write an LSHTC file, and tree.txt in its directory. The root is 0, and nodes start at 1."""
    numbers = {node: index + 1 for node, index in TAXONOMY.index.items()} | {"": 0}
    edges = (f"{numbers[parent]} {numbers[node]}\n" for node, parent in EDGES)
    path.with_name("tree.txt").write_text("".join(edges))
    fields = (", ".join(str(numbers[node]) for node in labels) for labels in documents["labels"])
    rows = zip(fields, to_sparse_features(documents["text"]), strict=True)
    path.write_text("".join(f"{labels} {features}\n" for labels, features in rows))


def generate_word_vectors(size):
    """Return vectors of shape (n_words, size). A node's words cluster, as in pretrained vectors."""
    rng = np.random.default_rng(0)
    node_centers = rng.normal(size=(len(TAXONOMY), size)).repeat(3, axis=0)
    centers = np.vstack([np.zeros((len(FILLER_WORDS), size)), node_centers])
    return (centers + rng.normal(0, 0.2, centers.shape)).astype(np.float32)


def generate_glove_text(size=24):
    """Return the word vectors in GloVe's text format."""
    rows = zip(VOCABULARY, generate_word_vectors(size), strict=True)
    return "".join(f"{word} {' '.join(f'{x:.3f}' for x in vector)}\n" for word, vector in rows)


def write_tokenizer(directory):
    """Write the files of a BERT tokenizer for the toy vocabulary."""
    (directory / "vocab.txt").write_text("\n".join(SPECIAL_TOKENS + VOCABULARY))
    (directory / "config.json").write_text(json.dumps({"model_type": "bert"}))


def write_encoder(directory, size=32):
    """Write a model directory in the hub's layout, whose hidden states are its word vectors."""
    from benchmarks.lookup_encoder import write_lookup_graph

    special_vectors = np.full((len(SPECIAL_TOKENS), size), 0.1, np.float32)
    write_lookup_graph(directory, np.vstack([special_vectors, generate_word_vectors(size)]))
    write_tokenizer(directory)


def generate_taxonomy(rng, node_count=14, max_parents=2):
    """Return a random DAG with two top-level nodes."""
    rows = []
    for node in range(node_count):
        parent_count = 0 if node < 2 else rng.integers(1, max_parents + 1)
        parents = [f"n{parent}" for parent in set(rng.integers(0, max(node, 1), parent_count))]
        rows += [(f"n{node}", parent, "") for parent in parents or [""]]
    return Taxonomy(rows)


def generate_labels(rng, taxonomy, count, max_labels=3):
    """Return a mask of shape (count, n_nodes) that includes ancestors. Some rows have no label."""
    return taxonomy.encode(
        rng.choice(taxonomy.ids, rng.integers(0, max_labels + 1)) for _ in range(count)
    )
