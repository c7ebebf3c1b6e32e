"""Cell values, and column matching by alias. Files, DataFrames and requests share both."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import pandas as pd

from hdlflow.errors import InputError

_R_VECTOR_PATTERN = re.compile(r"\s*(?:(?:c|list)\((.*)\)|character\(0\))\s*", re.DOTALL)
_IDENTIFIER_KEYS = ("code", "id", "uri", "label", "name", "term", "value")


def is_missing(value: Any) -> bool:
    """Return whether a cell is None, NaN, NA, NaT, or a blank string."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (pd.api.types.is_scalar(value) and bool(pd.isna(value)))


def to_text(value: Any) -> str:
    """Convert a cell to stripped text, or to "" if it is missing.

    Integral floats lose their ".0", since an integer column with missing values is read as float.
    """
    if is_missing(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()


def to_items(value: Any) -> list[Any]:
    """Convert a cell to a list: its items if it is one, else one item, or none if it is missing.

    R's `c(...)` wrapper is removed, and an object such as `{"code": "E52", "name": "Monetary
    Policy"}` is replaced by its identifier.
    """
    if isinstance(value, list):
        return [_get_identifier(item) for item in value]
    if isinstance(value, str) and (match := _R_VECTOR_PATTERN.fullmatch(value)):
        value = match[1]
    return [] if is_missing(value) else [_get_identifier(value)]


def _get_identifier(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    fields = {str(key).casefold(): value for key, value in item.items() if not is_missing(value)}
    return next((fields[key] for key in _IDENTIFIER_KEYS if key in fields), item)


class MergePolicy(Enum):
    """How to combine several table columns that match one `ColumnSpec`."""

    COALESCE = auto()  # Each row takes its first non-missing value, in alias order.
    FIRST = auto()  # Only the first matching alias is used.
    NUMBERED = auto()  # The first matching alias and its numbered variants (jel1, jel2), as a list.
    CONCATENATE = auto()  # All matching columns, as a list.


@dataclass(frozen=True)
class ColumnSpec:
    """A logical column. `aliases` are normalized column names in order of preference.

    `fallback` applies to a table that has none of the `aliases`.
    """

    aliases: tuple[str, ...]
    merge_policy: MergePolicy = MergePolicy.COALESCE
    fallback: ColumnSpec | None = None

    @classmethod
    def from_words(
        cls, aliases: str, merge_policy: MergePolicy = MergePolicy.COALESCE
    ) -> ColumnSpec:
        """Create a spec from aliases that are separated by spaces."""
        return cls(tuple(aliases.split()), merge_policy)

    @property
    def is_list(self) -> bool:
        """Whether several matching columns are merged into a list."""
        return self.merge_policy in (MergePolicy.NUMBERED, MergePolicy.CONCATENATE)

    def resolve_fallback(self, column_names: Iterable[str]) -> ColumnSpec:
        """Return the spec that applies to a table with `column_names`."""
        return self.fallback if self.fallback and not self.find_matches(column_names) else self

    def find_matches(self, column_names: Iterable[str]) -> list[str]:
        """Return the `column_names` that supply this column, in order of preference."""
        stems = {name: normalize_column_name(name) for name in column_names}
        if self.merge_policy is MergePolicy.NUMBERED:
            stems = {name: stem.rstrip("0123456789_") for name, stem in stems.items()}
        matches = [name for name, stem in stems.items() if stem in self.aliases]
        matches.sort(key=lambda name: self.aliases.index(stems[name]))
        if self.merge_policy in (MergePolicy.COALESCE, MergePolicy.CONCATENATE):
            return matches
        return [name for name in matches if stems[name] == stems[matches[0]]]


type ColumnSpecs = Mapping[str, ColumnSpec]


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Convert `name` to lower snake case: "JEL Codes " becomes "jel_codes".

    DSpace's language tag is dropped: "dc.title[en_US]" becomes "dc_title".
    """
    name = re.sub(r"^(dc\.[\w.]+)\[[^]]*\]", r"\1", name)
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def deduplicate_column_names(column_names: Iterable[str]) -> list[str]:
    """Append underscores to repeated names, which leaves their normalized form unchanged."""
    unique_names: dict[str, None] = {}
    for name in column_names:
        while name in unique_names:
            name += "_"
        unique_names[name] = None
    return list(unique_names)


def match_columns(column_names: Sequence[str], specs: ColumnSpecs) -> dict[str, list[str]]:
    """Map each key of `specs` to its matching `column_names`, omitting keys without a match."""
    return {
        key: names
        for key, spec in specs.items()
        if (names := spec.resolve_fallback(column_names).find_matches(column_names))
    }


def select_columns(table: pd.DataFrame, specs: ColumnSpecs) -> pd.DataFrame:
    """Return the columns of `specs` that `table` has, with None for missing values.

    `table` is indexed by (file name, row number), and the result keeps that index.
    """
    columns = {
        key: pd.Series(
            _merge_columns(table, names, specs[key].resolve_fallback(names)), dtype=object
        )
        for key, names in match_columns(list(table.columns), specs).items()
    }
    return pd.DataFrame(columns, range(len(table)), copy=False).set_axis(table.index)


def format_location(location: Any) -> str:
    """Format a (file name, row number) index entry for a message."""
    return "{}, row {}".format(*location)


def _merge_columns(table: pd.DataFrame, names: list[str], spec: ColumnSpec) -> list[Any]:
    if len(names) == 1:
        return [None if is_missing(cell) else cell for cell in table[names[0]].tolist()]
    merged: list[Any] = []
    for index, row in enumerate(zip(*(table[name].tolist() for name in names), strict=True)):
        cells = {name: cell for name, cell in zip(names, row, strict=True) if not is_missing(cell)}
        if len(cells) > 1 and spec.is_list:
            merged.append([item for cell in cells.values() for item in to_items(cell)])
            continue
        if len(cells) > 1:
            first, second, *_ = cells
            is_duplicate = normalize_column_name(first) == normalize_column_name(second)
            is_duplicate &= "[" not in first + second
            if is_duplicate and str(cells[first]) != str(cells[second]):
                raise InputError(
                    f"{format_location(table.index[index])}, has different values in two columns "
                    f"named {first!r}. Remove one of the columns."
                )
        merged.append(next(iter(cells.values()), None))
    return merged
