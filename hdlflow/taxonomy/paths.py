"""Labels that are paths, such as Science/Physics/Optics, and the taxonomy that they define."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hdlflow.errors import InputError
from hdlflow.io.columns import normalize_column_name, to_items, to_text
from hdlflow.taxonomy.hierarchy import MAX_DEPTH, Taxonomy

# In order of precedence, because a name may contain a later one: Computing > Input/Output.
PATH_SEPARATORS = (">", "::", "--", "\\", "/")
LABEL_SEPARATOR_PATTERN = re.compile(r"[;|\n]|['\"]\s*,?\s+['\"]|['\"],['\"]")
WRAPPER_CHARACTERS = "[]{}'\". \t\r\xa0"
_PATH_PATTERN = re.compile(r"[^\W\d][^\W\d]\W{0,2}(?:[>\\/]|::)\s?\w")
_URI_PATTERN = re.compile(r"<?[A-Za-z][\w+.-]*://")
_LEVEL_COLUMN_PATTERN = re.compile(r"(?:\w+_)?(?:level|lvl|tier|cat|l)_?([0-9]{1,2})(?:_name)?")
# The Web of Science benchmark has Domain and area.
_NAMED_LEVELS = {"domain": 1, "area": 2, "category": 1, "subcategory": 2, "sub_category": 2}


def find_level_columns(column_names: Iterable[str]) -> list[str]:
    """Return two or more columns that are named after levels (Level 1, Cat2), from the top down."""
    levels = {}
    for name in column_names:
        normalized = normalize_column_name(name)
        if match := _LEVEL_COLUMN_PATTERN.fullmatch(normalized):
            levels[name] = int(match[1])
        elif normalized in _NAMED_LEVELS:
            levels[name] = _NAMED_LEVELS[normalized]
    is_valid = len(set(levels.values())) == len(levels) > 1
    return sorted(levels, key=levels.__getitem__) if is_valid else []


def split_path(path: str, separator: str) -> list[str]:
    """Return the node names in `path`, with normalized whitespace. "->" counts as ">"."""
    names = path.replace(f"-{separator}", separator).split(separator)
    return [" ".join(name.split()) for name in names if name.strip()]


def strip_wrappers(label: str) -> str:
    """Strip the brackets and quotes of a serialized list. A name may end in a period."""
    return label.strip(WRAPPER_CHARACTERS.replace(".", ""))


def is_mostly_paths(cells: Iterable[Any]) -> bool:
    """Return whether at least half of the labels are paths. E52/G21 and N/A are not paths."""
    labels = [to_text(item) for cell in cells for item in to_items(cell)]
    return 2 * sum(bool(_PATH_PATTERN.search(label)) for label in labels) >= max(len(labels), 1)


def build_path_taxonomy(cells: Sequence[Any]) -> Taxonomy:
    """Build the taxonomy of all the paths in the label `cells`.

    A node's id is its full path, joined by "/", in the most frequent capitalization of each name.
    """
    item_counts = Counter(to_text(item) for cell in cells for item in to_items(cell))
    if uri := next(filter(_URI_PATTERN.match, map(strip_wrappers, item_counts)), None):
        raise InputError(
            f"The label {uri[:100]!r} is a URI, not a path. Set `taxonomy` to the vocabulary that "
            "defines it."
        )
    separator = max(PATH_SEPARATORS, key=lambda text: sum(text in item for item in item_counts))
    label_counts: Counter[str] = Counter()
    for item, count in item_counts.items():
        for label in LABEL_SEPARATOR_PATTERN.split(item):
            label_counts[strip_wrappers(label)] += count
    has_lists = any(isinstance(cell, list) for cell in cells)
    is_comma_separated = not has_lists and not any(map(LABEL_SEPARATOR_PATTERN.search, item_counts))
    top_names = {
        name.casefold() for label in label_counts for name in split_path(label, separator)[:1]
    }

    name_counts: dict[tuple[str, ...], Counter[str]] = {}
    for label, count in label_counts.items():
        for path in _split_at_commas(label, separator, top_names, is_comma_separated):
            key: tuple[str, ...] = ()
            for name in split_path(path, separator)[: MAX_DEPTH + 1]:
                key += (name.casefold(),)
                name_counts.setdefault(key, Counter())[name] += count
    node_ids: dict[tuple[str, ...], str] = {(): ""}
    rows = []
    for key, counts in name_counts.items():
        name = max(sorted(counts), key=counts.__getitem__)
        parent_id = node_ids[key[:-1]]
        node_ids[key] = f"{parent_id}/{name}" if parent_id else name
        rows.append((node_ids[key], parent_id, name))
    return Taxonomy(rows)


def _split_at_commas(
    label: str, separator: str, top_names: set[str], is_comma_separated: bool
) -> list[str]:
    """Split `label` at each comma that precedes a top-level name. Other commas are in names."""
    first_segment, *segments = label.split(",")
    paths = [first_segment]
    for segment in segments:
        names = split_path(segment, separator)
        is_inside_top_name = len(split_path(paths[-1], separator)) < 2 and any(
            name.startswith(f"{paths[-1].strip()},".casefold()) for name in top_names
        )
        is_path = len(names) > 1
        if is_inside_top_name:
            paths[-1] += f",{segment}"
        elif not names or (names[0].casefold() in top_names and (is_comma_separated or is_path)):
            paths.append(segment)
        elif is_comma_separated and is_path:
            raise InputError(
                f"{label[:100]!r} may be one path or several. Separate labels with ';', or end a "
                "single label with it."
            )
        else:
            paths[-1] += f",{segment}"
    return paths
