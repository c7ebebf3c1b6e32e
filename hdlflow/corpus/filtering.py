"""Removal of unusable rows, merging of duplicates, and the log of every change to a row."""

from collections import Counter

import pandas as pd

from hdlflow.corpus.deduplication import compute_duplicate_keys, find_first_near_duplicates
from hdlflow.corpus.language import detect_foreign_languages
from hdlflow.corpus.preprocessing import SPARSE_FEATURES, get_text_columns, iter_joined_texts
from hdlflow.corpus.splits import HELD_OUT_SPLITS
from hdlflow.errors import InputError

REPAIRED = "repaired"
MERGED = "merged"
GROUPED = "grouped"
DROPPED = "dropped"
ACTIONS = (REPAIRED, MERGED, GROUPED, DROPPED)
CHANGE_COLUMNS = ["file", "row", "id", "action", "reason", "detail"]

_MAX_DETAIL_LENGTH = 300
_MAX_FOREIGN_FRACTION = 0.1
# A shorter text, such as "Annual Report", is a separate document if its labels differ. It still
# shares the group, and thus the split, of its duplicates.
_MIN_MERGE_LENGTH = 60


class ChangeLog:
    """The changes that preparation makes to `rows`, stored as changes.csv.

    `rows` has the columns `file`, `row` and `id`. Methods identify a row by its position in it.
    """

    def __init__(self, rows: pd.DataFrame) -> None:
        self._locations = rows[["file", "row", "id"]].to_numpy(dtype=object)
        self._entries: list[tuple[int, str, str, str]] = []

    def add(self, row: int, action: str, reason: str, detail: str = "") -> None:
        """Record one change. `action` is one of `ACTIONS`."""
        self._entries.append((row, action, reason, detail[:_MAX_DETAIL_LENGTH]))

    def describe_row(self, row: int) -> str:
        """Return the id and the location of `row`, for the detail of another row's change."""
        file_name, row_number, document_id = self._locations[row]
        return f"{document_id} ({file_name}, row {row_number})"

    def to_frame(self) -> pd.DataFrame:
        """Return the changes in row order, with `CHANGE_COLUMNS`."""
        entries = sorted(self._entries, key=lambda entry: entry[0])
        rows = [(*self._locations[row], *change) for row, *change in entries]
        return pd.DataFrame(rows, columns=CHANGE_COLUMNS, dtype=object)

    def count_reasons(self) -> dict[str, dict[str, int]]:
        """Return the number of changes by action and reason, most frequent first."""
        counts: dict[str, Counter[str]] = {action: Counter() for action in ACTIONS}
        for _, action, reason, _ in self._entries:
            counts[action][reason] += 1
        return {action: dict(reasons.most_common()) for action, reasons in counts.items()}


class DocumentFilter:
    """Filters `rows` step by step and logs each change. Held-out rows are never removed."""

    def __init__(self, rows: pd.DataFrame, changes: ChangeLog) -> None:
        self.rows = rows
        self._changes = changes

    @property
    def is_held_out(self) -> pd.Series:
        """Whether the source declares each remaining row as validation or test."""
        return self.rows["split"].isin(HELD_OUT_SPLITS)

    def drop_unusable(self) -> None:
        """Drop the rows that have no text or no known label."""
        is_empty = (self.rows[get_text_columns(self.rows.columns)] == "").all(axis=1)
        self._drop(DROPPED, "no text", dict.fromkeys(self.rows.index[is_empty], ""))
        unknown = self.rows["unknown_labels"][self.rows["labels"].isna()].map("; ".join)
        self._drop(DROPPED, "no known label", unknown[unknown != ""].to_dict())
        self._drop(DROPPED, "unlabelled", unknown[unknown == ""].to_dict())

    def drop_foreign(self, language: str, source_name: str) -> None:
        """Drop the rows that are not in `language`. Raise InputError if they exceed a tenth.

        A single row does not count as a tenth, so that a tiny file can have an outlier.
        """
        if SPARSE_FEATURES in self.rows:
            return
        rows = self.rows[~self.is_held_out]
        languages = detect_foreign_languages(iter_joined_texts(rows), len(rows), language)
        foreign = pd.Series(languages, rows.index, object).dropna()
        if len(foreign) > max(_MAX_FOREIGN_FRACTION * len(rows), 1 if len(rows) > 1 else 0):
            most_common = foreign.mode()[0]
            examples = ", ".join(map(self._changes.describe_row, foreign.index[:3]))
            raise InputError(
                f"`language={language}` would drop {len(foreign):,} of {len(rows):,} documents in "
                f"{source_name}, such as {examples}. The most common language among them is "
                f"{most_common!r}. Train with `language=any` to keep all documents, or with "
                f"`language={most_common}` if that is the corpus's language, or remove those rows."
            )
        self._drop(DROPPED, "other language", foreign.to_dict())

    def merge_duplicates(self) -> None:
        """Add the key `paper`, and merge duplicates into one row with the union of their labels.

        The labels of a held-out row are not changed.
        """
        self.rows = self.rows.assign(paper=compute_duplicate_keys(self.rows))
        labels, is_held_out = self.rows["labels"].to_dict(), self.is_held_out
        candidates = self._find_representatives()
        texts = iter_joined_texts(self.rows.loc[list(candidates)])
        targets = {
            row: target
            for (row, target), text in zip(candidates.items(), texts, strict=True)
            if len(text) >= _MIN_MERGE_LENGTH or labels[row] == labels[target]
        }
        for row, target in targets.items():
            if not is_held_out[target]:
                labels[target] = sorted({*labels[target], *labels[row]})
        self.rows = self.rows.assign(labels=pd.Series(labels, dtype=object))
        details = {row: self._changes.describe_row(target) for row, target in targets.items()}
        self._drop(MERGED, "duplicate", details)

    def group_near_duplicates(self) -> None:
        """Give near-duplicates one `paper`, and drop those that would leak a held-out row."""
        groups = self.rows["paper"].to_numpy()[find_first_near_duplicates(self.rows)]
        self.rows = self.rows.assign(paper=groups)
        is_held_out, leaking = self.is_held_out, {}
        for row, representative in self._find_representatives().items():
            detail = self._changes.describe_row(representative)
            if is_held_out[representative]:
                leaking[row] = detail
            else:
                self._changes.add(row, GROUPED, "version of a paper", detail)
        self._drop(DROPPED, "version of a held-out paper", leaking)

    def _find_representatives(self) -> dict[int, int]:
        """Map each other row of a group to its first held-out row, or else to its first row."""
        groups = self.rows["paper"]
        repeated = groups[groups.duplicated(keep=False)]
        ranked = repeated.iloc[(~self.is_held_out[repeated.index]).argsort(kind="stable")]
        first_rows = {group: row for row, group in ranked[::-1].items()}
        return {row: first_rows[group] for row, group in ranked.items() if row != first_rows[group]}

    def _drop(self, action: str, reason: str, details: dict[int, str]) -> None:
        held_out_rows = set(self.rows.index[self.is_held_out])
        rows = [row for row in details if row not in held_out_rows]
        for row in rows:
            self._changes.add(row, action, reason, details[row])
        self.rows = self.rows.drop(rows)
