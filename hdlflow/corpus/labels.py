"""Parsing of a label cell into taxonomy nodes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from hdlflow.io.columns import to_items, to_text
from hdlflow.taxonomy import jel, paths
from hdlflow.taxonomy.hierarchy import ROOT, Taxonomy

# Ids and names may contain these separators, so text is split only if it is not a node.
_SEPARATORS = [paths.LABEL_SEPARATOR_PATTERN, re.compile(",")]
_MAX_SEGMENTS_PER_NAME = 8
_MISSING_LABEL = re.compile(r"#?n[./]?a\.?|none|null|nan|[-–—?]+", re.IGNORECASE)
_ID_CHARACTER = re.compile(r"[\d.:_-]")
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_ID_AND_NAME = re.compile(r"(\S+?)(?:\s*[-–:]\s+|\s+)(.+)")
# MeSH marks a major topic with an asterisk, and appends qualifiers in lower case: *Music/education.
_MESH_HEADING = re.compile(r"\*?([A-Z0-9][^/*]*)\*?(?:/\*?[a-z][a-z &,]*\*?)*")

# The text in the source, and the id of its node (None if the label is unknown).
type Label = tuple[str, str | None]


@dataclass(frozen=True)
class ParsedLabels:
    """The labels of one cell.

    `labels` is None if the cell is unlabeled, and empty if it is an explicit empty list, which
    means that no node applies.
    """

    labels: tuple[Label, ...] | None

    @property
    def node_ids(self) -> list[str] | None:
        """The sorted node ids, or None if the cell is unlabeled or has only unknown labels."""
        if not self.labels:
            return None if self.labels is None else []
        return sorted({node_id for _, node_id in self.labels if node_id}) or None

    @property
    def unknown_labels(self) -> list[str]:
        """The labels that match no node."""
        return [text for text, node_id in self.labels or () if node_id is None]


class LabelParser:
    """Parses lists, delimited strings and printed lists of ids, names, paths or JEL codes."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        self._taxonomy = taxonomy
        self._is_jel = jel.is_jel(taxonomy)
        ids = taxonomy.ids
        # A spreadsheet shows the number 4 as 004, but does not store the zeros.
        numbers = [node_id for node_id in ids if _NUMBER.fullmatch(node_id)]
        unpadded = [node_id.lstrip("0") or "0" for node_id in numbers]
        synonyms = [(alias, row[0]) for alias, row in taxonomy.aliases.items() if len(row) == 1]
        self._ids_by_alias = (
            _index_aliases([alias for alias, _ in synonyms], [node_id for _, node_id in synonyms])
            | _index_aliases(unpadded, numbers)
            | _index_aliases(taxonomy.names, ids)
            | _index_aliases(ids, ids)
        )
        self.find_node = cache(self._find_node)

    def parse(self, cell: Any) -> ParsedLabels:
        """Parse one cell. Placeholders such as "N/A" are skipped unless they name a node."""
        items = [to_text(item) for item in to_items(cell)]
        if items and all(item in self._taxonomy.index for item in items):
            return ParsedLabels(tuple((item, item) for item in items))
        labels = tuple(self._iter_labels(items))
        is_empty_list = cell == [] or any(item.replace(" ", "") == "[]" for item in items)
        return ParsedLabels(labels if labels or is_empty_list else None)

    def _iter_labels(self, items: list[str]) -> Iterator[Label]:
        codes = jel.parse_field(";".join(items), self._taxonomy) if self._is_jel else None
        for text, node_id in [(item, None) for item in items] if codes is None else codes:
            if node_id:
                yield text, node_id
                continue
            for label in self._split_labels(text, 0):
                if successors := self._taxonomy.aliases.get(label.strip("<>"), [])[1:]:
                    # A deprecated concept can have several replacements.
                    yield from ((label, successor) for successor in successors)
                if self.find_node(label) or not _MISSING_LABEL.fullmatch(label):
                    yield label, self.find_node(label)

    def _find_node(self, label: str) -> str | None:
        """Return the id of the node that `label` names by id, name, alias, URI or path."""
        if label in self._taxonomy.index:
            return label
        if label.startswith("<") and label.endswith(">"):
            label = label[1:-1]
        if node_id := self._ids_by_alias.get(_normalize_label(label)):
            return node_id
        if node_ids := self._taxonomy.aliases.get(label):
            return node_ids[0]
        if label.startswith(("http://", "https://")):
            node_id = re.split("[/#]", label.rstrip("/"))[-1]
            return node_id if node_id in self._taxonomy.index and label.count("://") == 1 else None
        for separator in paths.PATH_SEPARATORS:
            if separator in label and (node_id := self._resolve_path(label, separator)):
                return node_id
        if (match := _ID_AND_NAME.fullmatch(label)) and match[1] in self._taxonomy.index:
            name = self._taxonomy.names[self._taxonomy.index[match[1]]]
            return match[1] if _normalize_label(match[2]) == _normalize_label(name) else None
        if match := _MESH_HEADING.fullmatch(label):
            return self._ids_by_alias.get(_normalize_label(match[1]))
        return None

    def _resolve_path(self, path: str, separator: str) -> str | None:
        node: int | None = ROOT
        for name in paths.split_path(path, separator):
            node = self._children.get((node, _normalize_label(name)))
        return None if node is None or node == ROOT else self._taxonomy.ids[node]

    @cached_property
    def _children(self) -> dict[tuple[int | None, str], int | None]:
        """Child indices by (parent index, normalized name or id). None if that is ambiguous."""
        children: dict[tuple[int | None, str], int | None] = {}
        names, ids = self._taxonomy.names, self._taxonomy.ids
        for parent, child in self._taxonomy.edges.tolist():
            for alias in {_normalize_label(names[child]), _normalize_label(ids[child])}:
                children[parent, alias] = None if (parent, alias) in children else child
        return children

    def _match_label(self, text: str) -> str | None:
        """Return `text` without surrounding quotes or brackets if it names a node, else None."""
        variants = (text.strip(), paths.strip_wrappers(text), text.strip(paths.WRAPPER_CHARACTERS))
        return next(filter(self.find_node, variants), None)

    def _split_labels(self, text: str, separator_index: int) -> Iterator[str]:
        """Split `text` at each of `_SEPARATORS` from `separator_index` on, then at whitespace."""
        if label := self._match_label(text):
            yield label
        elif separator_index < len(_SEPARATORS):
            for segment in self._split_by_longest_match(text, _SEPARATORS[separator_index]):
                yield from self._split_labels(segment, separator_index + 1)
        elif stripped := text.strip(paths.WRAPPER_CHARACTERS):
            words = [word for word in stripped.split() if word != "and"]
            has_id = any(word in self._taxonomy.index for word in words)
            is_uri_list = all("://" in word for word in words)
            is_id_list = is_uri_list or (has_id and all(map(_ID_CHARACTER.search, words)))
            # Any other sequence of words may be a single unknown label.
            yield from words if is_id_list or all(map(self.find_node, words)) else [stripped]

    def _split_by_longest_match(self, text: str, separator: re.Pattern[str]) -> Iterator[str]:
        """Split at `separator`, but keep adjacent segments together if they name one node."""
        matches = list(separator.finditer(text))
        starts = [0, *(match.end() for match in matches)]
        ends = [*(match.start() for match in matches), len(text)]
        first = 0
        while first < len(starts):
            last = min(first + _MAX_SEGMENTS_PER_NAME, len(ends)) - 1
            while last > first and not self._match_label(text[starts[first] : ends[last]]):
                last -= 1
            yield text[starts[first] : ends[last]]
            first = last + 1


def _normalize_label(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _index_aliases(aliases: list[str], node_ids: list[str]) -> dict[str, str]:
    """Map each normalized alias to its node id, omitting the ambiguous aliases."""
    keys = [_normalize_label(alias) for alias in aliases]
    counts = Counter(keys)
    return {key: node_id for key, node_id in zip(keys, node_ids, strict=True) if counts[key] == 1}
