"""Synthetic corpora of any size, derived from a real one. They are valid for timing only."""

from itertools import chain

import numpy as np
import pandas as pd

NEAR_DUPLICATE_FRACTION = 0.02
NEAR_DUPLICATE_SUFFIX = "-v2"


def generate_documents(source: pd.DataFrame, document_count: int, seed: int = 0) -> pd.DataFrame:
    """Copy `source` rows and resample every third word, which gives distinct documents.

    The last rows are near-duplicates of the first: `ID-v2` has another title, and an abstract
    whose first quarter is replaced.
    """
    rng = np.random.default_rng(seed)
    all_words = np.array([*chain.from_iterable(map(str.split, source["abstract"]))], dtype=object)

    def sample_words(count: int) -> np.ndarray:
        return all_words[rng.integers(len(all_words), size=count)]

    def resample_words(text: str) -> str:
        words = text.split()
        words[::3] = sample_words(len(words[::3]))
        return " ".join(words)

    def replace_prefix(text: str) -> str:
        words = text.split()
        return " ".join([*sample_words(15), *words[len(words) // 4 :]])

    duplicate_count = round(NEAR_DUPLICATE_FRACTION * document_count)
    rows = source.iloc[np.arange(document_count - duplicate_count) % len(source)]
    documents = pd.DataFrame(
        {
            "id": [f"p{index}" for index in range(len(rows))],
            "title": [resample_words(title) for title in rows["title"]],
            "abstract": [resample_words(abstract) for abstract in rows["abstract"]],
            "labels": [", ".join(labels) for labels in rows["labels"]],
        }
    )
    originals = documents[:duplicate_count]
    near_duplicates = originals.assign(
        id=originals["id"] + NEAR_DUPLICATE_SUFFIX,
        title=originals["title"].map(lambda title: resample_words(title[::-1])),
        abstract=originals["abstract"].map(replace_prefix),
    )
    return pd.concat([documents, near_duplicates], ignore_index=True)


def add_leaf_level(
    documents: pd.DataFrame, taxonomy: pd.DataFrame, child_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give each leaf `child_count` children, and assign documents to them by title length."""
    leaves = set(taxonomy["id"]) - set(taxonomy["parent"])
    new_nodes = pd.DataFrame(
        [(f"{leaf}_{i}", leaf, f"Part {i}") for leaf in sorted(leaves) for i in range(child_count)],
        columns=taxonomy.columns,
    )
    new_labels = [
        [f"{label}_{len(title) % child_count}" if label in leaves else label for label in labels]
        for title, labels in zip(documents["title"], documents["labels"], strict=True)
    ]
    return documents.assign(labels=new_labels), pd.concat([taxonomy, new_nodes])
