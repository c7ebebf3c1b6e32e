"""The state of a review: the queue of documents, the audit and the decisions."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd

from hdlflow.annotation.documents import ReviewDocument
from hdlflow.annotation.store import REJECTED, DecisionStore
from hdlflow.annotation.suggestions import (
    JsonObject,
    Suggestion,
    SuggestionService,
    audit_labels,
    join_decisions,
)
from hdlflow.errors import InputError


class ReviewSession:
    """Documents and their suggestions by key. Most methods return a route's JSON response."""

    def __init__(
        self,
        service: SuggestionService,
        documents: Sequence[ReviewDocument],
        suggestions: Sequence[Suggestion],
        store: DecisionStore,
    ) -> None:
        self.service = service
        self._store = store
        pairs = sorted(
            zip(documents, suggestions, strict=True), key=lambda pair: pair[1].expected_f1
        )
        self._entries = {document.key: (document, suggestion) for document, suggestion in pairs}

    def get_entry(self, key: str) -> tuple[ReviewDocument, Suggestion]:
        """Return a document and its suggestion, or raise `InputError` for an unknown `key`."""
        if key not in self._entries:
            raise InputError("This document is not in the data under review. Reload the page.")
        return self._entries[key]

    def get_queue(self) -> list[JsonObject]:
        """Return a summary of each document, by ascending expected F1."""
        return [
            {
                "key": key,
                "title": suggestion.title,
                "expected_f1": suggestion.expected_f1,
                "flag": suggestion.flag,
            }
            for key, (_, suggestion) in self._entries.items()
        ]

    def get_finished_keys(self) -> list[str]:
        """Return the keys of this session's finished documents."""
        return sorted(self._store.get_finished_keys() & self._entries.keys())

    @cached_property
    def _findings(self) -> pd.DataFrame:
        return audit_labels(self.service.classifier, *zip(*self._entries.values(), strict=True))

    def get_findings(self) -> list[JsonObject]:
        """Return the audit's findings with their current decisions."""
        findings = join_decisions(self._findings, self._store.get_all_decisions())
        return list(findings.to_dict("records"))

    def build_view(self, key: str) -> JsonObject:
        """Return a document's text and its label tree with the current decisions."""
        document, suggestion = self.get_entry(key)
        decisions = self._store.get_decisions(key)
        view = self.service.build_view(suggestion, document.source_labels, decisions)
        return view | {"key": key, "id": document.id, "unknown_labels": document.unknown_labels}

    def apply_decision(self, key: str, labels: Sequence[str], decision: str | None) -> JsonObject:
        """Store `decision` for `labels`, keep the hierarchy consistent, and return the view.

        A label implies its ancestors. Rejecting a label therefore rejects its listed descendants,
        and accepting or clearing a label clears the rejection of its ancestors.
        """
        rows = self.build_view(key)["rows"]
        self.service.get_node_indices(labels)
        get_ancestor_ids = self.service.taxonomy.get_ancestor_ids
        ancestor_ids = {ancestor for label in labels for ancestor in get_ancestor_ids(label)}
        decisions: dict[str, str | None] = dict.fromkeys(labels, decision)
        for row in rows:
            if decision == REJECTED:
                if row["listed"] and set(labels).intersection(get_ancestor_ids(row["label"])):
                    decisions[row["label"]] = REJECTED
            elif row["label"] in ancestor_ids and row["decision"] == REJECTED:
                decisions[row["label"]] = None
        return self.record_decisions(key, decisions)

    def record_decisions(self, key: str, decisions: Mapping[str, str | None]) -> JsonObject:
        """Store `decisions` without propagating them, as undo requires, and return the view."""
        document, _ = self.get_entry(key)
        self.service.get_node_indices(decisions)
        self._store.record_decisions(key, document.id, decisions)
        return self.build_view(key)

    def set_finished(self, key: str, finished: bool) -> list[str]:
        """Mark a document as finished or reopen it, and return all finished keys."""
        self.get_entry(key)
        self._store.set_finished(key, finished)
        return self.get_finished_keys()
