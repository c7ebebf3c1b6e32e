"""Suggested labels for review, and the audit of existing labels against them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.annotation.documents import ReviewDocument
from hdlflow.annotation.search import NodeSearchIndex
from hdlflow.annotation.store import LabelDecisions
from hdlflow.corpus.documents import to_document_frame
from hdlflow.corpus.preprocessing import get_text_columns
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.inference.explanation import SimilarDocumentIndex, find_phrase_spans
from hdlflow.inference.selection import LabelSelector, extend_to_min_labels
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

type JsonObject = dict[str, Any]

# The threshold that maximizes F1 is half the attainable F1, which is seldom above 0.6.
_MIN_SUGGESTED_PROBABILITY = 0.3
_MIN_ALTERNATIVE_PROBABILITY = 0.03
_MIN_STORED_PROBABILITY = 0.002
_ALTERNATIVE_COUNT = 3
_MAX_TITLE_LENGTH = 160
_CACHE_SIZE = 64
_COLUMNS = ["key", "id", "title", "finding", "label", "name", "confidence", "given"]
# The columns of an audit file.
AUDIT_COLUMNS = [*_COLUMNS[1:], "verdict"]
_MIN_MISSING_PROBABILITY = 0.5
_MAX_WRONG_PROBABILITY = 0.15


@dataclass(frozen=True)
class Suggestion:
    """The model's output for one document.

    Attributes:
        parts: The text to display, by column name.
        cleaned_text: The text that the model received.
        flag: Why the prediction is unreliable, or "".
        sparse_probabilities: The probabilities without negligible ones, shape (1, n_nodes).
        suggested: The indices of the suggested nodes. Flagged text has none.
        alternatives: The indices of the most probable nodes that are not suggested.
        expected_f1: The expected F1 of `suggested`.
    """

    parts: dict[str, str]
    cleaned_text: str
    flag: str
    sparse_probabilities: sparse.csr_array
    suggested: Sequence[int] = ()
    alternatives: Sequence[int] = ()
    expected_f1: float = 0

    @property
    def probabilities(self) -> np.ndarray:
        """The calibrated probabilities, shape (n_nodes,)."""
        return self.sparse_probabilities.toarray()[0]

    @property
    def title(self) -> str:
        """The start of the first non-empty text column."""
        return next(filter(None, self.parts.values()), "")[:_MAX_TITLE_LENGTH]


def compute_suggestions(
    classifier: Classifier, documents: pd.DataFrame, use_cache: bool
) -> list[Suggestion]:
    """Return a suggestion for each row. With `use_cache`, expensive features are cached on disk."""
    texts = classifier.preprocessor.transform(documents)
    columns, parts = get_text_columns(documents.columns), classifier.get_display_parts(documents)
    zeros = sparse.csr_array((1, len(classifier.taxonomy)), dtype=np.float32)
    suggestions = [
        Suggestion(dict(zip(columns, row_parts, strict=True)), text, flag, zeros)
        for row_parts, text, flag in zip(parts, texts, classifier.flag_texts(texts), strict=True)
    ]
    model = classifier.model.with_cache(use_cache)
    for batch in iter_batches(len(texts), description="Scoring"):
        if rows := [row for row in range(len(texts))[batch] if texts[row]]:
            scores = model.predict_scores([texts[row] for row in rows])
            predictions = LabelSelector(classifier).select(scores, scores)
            outputs = zip(rows, predictions, classifier.calibrator.transform(scores), strict=True)
            for row, nodes, probabilities in outputs:
                suggestions[row] = _select_nodes(suggestions[row], classifier, nodes, probabilities)
    return suggestions


def _select_nodes(
    suggestion: Suggestion, classifier: Classifier, predicted: list[int], probabilities: np.ndarray
) -> Suggestion:
    """Complete `suggestion` from its `probabilities`, of shape (n_nodes,).

    The `predicted` nodes are only added as alternatives, because thresholds that were tuned for
    macro-F1 also select improbable labels.
    """
    taxonomy = classifier.taxonomy
    # The probability that a node is a label and that none of its children is.
    scores = probabilities * classifier.terminal_fractions
    high_scores = scores * (scores >= _MIN_SUGGESTED_PROBABILITY)
    plausible_scores = scores * (scores >= _MIN_ALTERNATIVE_PROBABILITY)
    top_nodes = extend_to_min_labels(taxonomy, [], high_scores, len(taxonomy))
    top_nodes = extend_to_min_labels(taxonomy, top_nodes, scores, 1)
    listed_count = len(top_nodes) + _ALTERNATIVE_COUNT
    listed = set(extend_to_min_labels(taxonomy, top_nodes, plausible_scores, listed_count))
    listed.update(node for node in predicted if plausible_scores[node])
    suggested = [] if suggestion.flag else top_nodes
    stored = probabilities * (probabilities >= _MIN_STORED_PROBABILITY)
    return replace(
        suggestion,
        sparse_probabilities=sparse.csr_array(stored[None]),
        suggested=suggested,
        alternatives=sorted(listed - set(suggested)),
        expected_f1=float(2 * scores[suggested].sum() / max(len(suggested) + scores.sum(), 1)),
    )


def _build_tree_rows(
    taxonomy: Taxonomy, nodes: Iterable[int], probabilities: np.ndarray
) -> list[JsonObject]:
    """List `nodes` and their ancestors in preorder, with siblings by descending probability.

    A node with several parents appears once, under one of them.
    """

    def iter_rows(paths: Sequence[list[int]], depth: int) -> Iterator[JsonObject]:
        siblings = {path[depth] for path in paths if len(path) > depth}
        for node in sorted(siblings, key=lambda node: (-probabilities[node], node)):
            node_paths = [path for path in paths if path[depth : depth + 1] == [node]]
            yield {
                "label": taxonomy.ids[node],
                "name": taxonomy.names[node],
                "path": [taxonomy.names[ancestor] for ancestor in node_paths[0][:depth]],
                "probability": round(float(probabilities[node]), 3),
            }
            yield from iter_rows(node_paths, depth + 1)

    return list(iter_rows([taxonomy.get_path(node, probabilities) for node in nodes], 0))


class SuggestionService:
    """Suggestions, evidence and taxonomy search for any text. Recent results are cached."""

    def __init__(self, classifier: Classifier, similar_index: SimilarDocumentIndex | None) -> None:
        self.classifier = classifier
        self.taxonomy = classifier.taxonomy
        self.suggest_labels = lru_cache(_CACHE_SIZE)(self._suggest_labels)
        self._attribute_phrases = lru_cache(_CACHE_SIZE)(classifier.attribute_phrases)
        self._similar_index = similar_index
        self._search_index = NodeSearchIndex(self.taxonomy)

    def _suggest_labels(self, title: str, abstract: str) -> Suggestion:
        frame = pd.DataFrame({"title": [title], "abstract": [abstract]}, dtype=object)
        documents = to_document_frame(frame, "The text")
        return compute_suggestions(self.classifier, documents, use_cache=False)[0]

    def get_node_indices(self, labels: Iterable[str]) -> list[int]:
        """Return the index of each node id, or raise `InputError` for an unknown one."""
        try:
            return [self.taxonomy.index[label] for label in labels]
        except KeyError as error:
            raise InputError(f"The model's taxonomy has no label {error}.") from None

    def build_view(
        self, suggestion: Suggestion, source_labels: set[str], decisions: LabelDecisions
    ) -> JsonObject:
        """Return the text and the label tree. A row that is not `listed` is only an ancestor."""
        listed = {*suggestion.suggested, *suggestion.alternatives}
        listed.update(self.get_node_indices([*source_labels, *decisions]))
        rows = _build_tree_rows(self.taxonomy, listed, suggestion.probabilities)
        for row in rows:
            node = self.taxonomy.index[row["label"]]
            row["listed"] = node in listed
            row["suggested"] = node in suggestion.suggested
            row["in_source"] = row["label"] in source_labels
            row["decision"] = decisions.get(row["label"])
            row["unseen"] = not (self.classifier.support[node] or row["probability"])
        return {"parts": suggestion.parts, "flag": suggestion.flag, "rows": rows}

    def explain_labels(self, suggestion: Suggestion, labels: Sequence[str]) -> JsonObject:
        """Return the evidence by label. `spans` are offsets into each part, in code points."""
        nodes, text = self.get_node_indices(labels), suggestion.cleaned_text
        attribution = self._attribute_phrases(text, tuple(suggestion.parts.values()))
        index = self._similar_index
        similar = index.query(text, nodes) if index else [[]] * len(nodes)
        tokenizer = self.classifier.detector.term_statistics.tokenizer
        evidence = {}
        for label, node, titles in zip(labels, nodes, similar, strict=True):
            phrases = attribution.get_top_phrases(node)
            spans = {
                name: sorted(
                    span for item in phrases for span in find_phrase_spans(part, item, tokenizer)
                )
                for name, part in suggestion.parts.items()
            }
            evidence[label] = {"phrases": phrases, "spans": spans, "similar": titles}
        return evidence

    def search_nodes(self, suggestion: Suggestion, query: str) -> list[JsonObject]:
        """Return a tree row for each node that matches `query`, the best match first."""
        probabilities = suggestion.probabilities
        nodes = self._search_index.find_nodes(query, probabilities)
        return [_build_tree_rows(self.taxonomy, [node], probabilities)[-1] for node in nodes]


def audit_labels(
    classifier: Classifier, documents: Sequence[ReviewDocument], suggestions: Sequence[Suggestion]
) -> pd.DataFrame:
    """List probably missing and probably wrong labels alternately, the most probable first.

    A rare label always has a low probability, so a label is reported as wrong only if the mean
    probability over it and its ancestors is low, and only if it has training documents.
    Unlabeled and flagged documents are skipped.
    """
    taxonomy, has_support = classifier.taxonomy, classifier.support > 0
    findings: dict[str, list[tuple[float, list[Any]]]] = {"missing": [], "wrong": []}
    for document, suggestion in zip(documents, suggestions, strict=True):
        labels = sorted(document.source_labels)
        if not labels or suggestion.flag:
            continue
        probabilities, y_true = suggestion.probabilities, taxonomy.encode([labels])
        y_pred = taxonomy.select_most_specific(probabilities[None] >= _MIN_MISSING_PROBABILITY)
        missing_nodes = np.flatnonzero(y_pred & ~y_true).tolist()
        candidates = [("missing", node, -probabilities[node]) for node in missing_nodes]
        for node in np.flatnonzero(taxonomy.select_most_specific(y_true) & has_support).tolist():
            path_probability = probabilities[taxonomy.get_ancestor_indices(node)].mean()
            if path_probability <= _MAX_WRONG_PROBABILITY:
                candidates.append(("wrong", node, path_probability))
        for kind, node, sort_key in candidates:
            cells = taxonomy.ids[node], taxonomy.names[node], round(float(probabilities[node]), 3)
            row = [document.key, document.id, suggestion.title, kind, *cells, labels]
            findings[kind].append((sort_key, row))
    rankings = [sorted(entries, key=itemgetter(0)) for entries in findings.values()]
    rows = [entry[1] for entry in chain.from_iterable(zip_longest(*rankings)) if entry]
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=object)


def join_decisions(findings: pd.DataFrame, decisions: dict[str, LabelDecisions]) -> pd.DataFrame:
    """Add the column `verdict`: the decision on each finding's label, or ""."""
    pairs = zip(findings["key"], findings["label"], strict=True)
    return findings.assign(verdict=[decisions.get(key, {}).get(label, "") for key, label in pairs])
