"""Search for taxonomy nodes by id or by words of their names."""

import heapq
import re
import unicodedata

import numpy as np

from hdlflow.corpus.labels import LabelParser
from hdlflow.taxonomy.hierarchy import Taxonomy

_MAX_RESULTS = 12
_MAX_QUERY_WORDS = 12
# The leading space and four letters, so that "labour" matches "labor".
_STEM_LENGTH = 5


def _normalize_words(text: str) -> str:
    """Remove case, accents and punctuation, and put a space before each word."""
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    return "".join(f" {word}" for word in re.findall(r"[^\W_]+", unaccented.casefold()))


class NodeSearchIndex:
    """The normalized id and name of each node and of its ancestors."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._node_ids = taxonomy.ids
        self._parser = LabelParser(taxonomy)
        self._id_texts = [_normalize_words(node_id) for node_id in taxonomy.ids]
        self._node_texts = [
            id_text + _normalize_words(name)
            for id_text, name in zip(self._id_texts, taxonomy.names, strict=True)
        ]
        self._path_texts = [
            "".join(self._node_texts[ancestor] for ancestor in taxonomy.get_ancestor_indices(node))
            for node in range(len(taxonomy))
        ]

    def find_nodes(self, query: str, probabilities: np.ndarray) -> list[int]:
        """Return the indices of the best matches: ids first, then names by matching words.

        `probabilities`, of shape (n_nodes,), breaks ties.
        """
        phrase = _normalize_words(query)
        if not phrase:
            return []
        parsed_ids = self._parser.parse(query).node_ids or []
        # In a script without spaces, a word can start at any character.
        words = [f" {word}" if word.isascii() else word for word in phrase.split()]
        words = words[:_MAX_QUERY_WORDS]
        stems = [word[:_STEM_LENGTH] if word[1:].isalpha() else word for word in words]

        def compute_rank(node: int) -> tuple[float, ...]:
            id_text, node_text = self._id_texts[node], self._node_texts[node]
            stem_match_count = sum(stem in node_text for stem in stems)
            name_word_count = node_text.count(" ") - id_text.count(" ")
            return (
                self._node_ids[node] in parsed_ids,
                id_text.startswith(phrase),
                phrase in node_text,
                sum(term in self._path_texts[node] for term in words + stems),
                stem_match_count,
                stem_match_count == name_word_count,
                probabilities[node],
            )

        matches = (
            node
            for node, path_text in enumerate(self._path_texts)
            if self._node_ids[node] in parsed_ids or any(stem in path_text for stem in stems)
        )
        return heapq.nlargest(_MAX_RESULTS, matches, key=compute_rank)
