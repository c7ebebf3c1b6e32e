"""Load a `Taxonomy` from a table, a text file or a SKOS vocabulary."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise

import pandas as pd

from hdlflow.errors import InputError
from hdlflow.io import records
from hdlflow.io.columns import (
    ColumnSpec,
    MergePolicy,
    format_location,
    normalize_column_name,
    select_columns,
    to_items,
    to_text,
)
from hdlflow.io.content import FileContent, open_content
from hdlflow.io.remote import fetch_input
from hdlflow.io.table_readers import PLAIN_TEXT_SUFFIXES, TABLE_READERS, has_header, read_table
from hdlflow.taxonomy import paths
from hdlflow.taxonomy.hierarchy import MAX_DEPTH, Taxonomy
from hdlflow.taxonomy.jel import identify_scheme, load_jel_taxonomy

_COLUMN_SPECS = {
    "id": ColumnSpec.from_words(
        "id code node child node_id child_id unique_id concept_id category_id label_id "
        "child_code notation narrower",
        MergePolicy.FIRST,
    ),
    "parent": ColumnSpec.from_words(
        "parent parent_id parent_code parents broader parent_name parent_category "
        "parent_category_id parent_node parent_uri broader_id",
        MergePolicy.NUMBERED,
    ),
    "name": ColumnSpec.from_words(
        "name heading label title preflabel pref_label preferred_label label_en display_name "
        "category_name term",
        MergePolicy.FIRST,
    ),
    "uri": ColumnSpec.from_words("uri url concept_uri", MergePolicy.FIRST),
    "path": ColumnSpec.from_words("path full_path category_path", MergePolicy.FIRST),
    "synonyms": ColumnSpec.from_words("synonyms alt_labels altlabel", MergePolicy.FIRST),
    # These only help to find the header row. `paths.find_level_columns` selects the levels.
    "level": ColumnSpec.from_words("level tier cat category l domain", MergePolicy.NUMBERED),
}
_RDF_SUFFIXES = (".rdf", ".ttl", ".xml", ".owl", ".skos", ".n3", ".nt")
_ROOT_ALIASES = {"", "root", "top", "0", "-1", "-", "null", "none", "na", "n/a", "nan"}
_LSHTC_LINE_PATTERN = re.compile(r"\s*[0-9]+(?:[ \t]+[0-9]+)+\s*")
_ID_PREFIX_PATTERN = re.compile(r"(?:([^\s<]*[0-9]\S*)(?:\s[-–]\s|\t)|<(\S+)>\t)?(.*)")
_OUTLINE_NUMBER_PATTERN = re.compile(r"[1-9][0-9]*(?:\.[1-9][0-9]*)*")
_MIN_PREFIXED_FRACTION = 0.3

# (id, parent, name)
type _Edge = tuple[str, str, str]
# Another spelling of a label, and its node ids.
type _Alias = tuple[str, list[str]]
# An id, or "" if the path is the id, and the names from the top down.
type _Path = tuple[str, list[str]]


def load_taxonomy(
    source: str | os.PathLike[str] | pd.DataFrame | Taxonomy,
    language: str = "en",
    taxonomy_format: str | None = None,
    columns: Sequence[str] | None = None,
) -> Taxonomy:
    """Load a taxonomy.

    `source` is "jel", a `Taxonomy`, a DataFrame, or the path or S3 URI of a table, a text file or
    a SKOS file. `language` selects among the names of a SKOS concept. `taxonomy_format` is needed
    only if the layout is ambiguous, and `columns`, such as ["parent=Broader term"], only for
    unusual column names.
    """
    if isinstance(source, Taxonomy):
        return source
    if isinstance(source, str) and source.casefold() == "jel":
        return load_jel_taxonomy()
    selection = _build_selection(columns or ())
    if isinstance(source, pd.DataFrame):
        name = "The taxonomy DataFrame"
        sources = [records.RecordSource.from_frame(name, source)]
        edges, aliases = _read_table(name, sources, selection, taxonomy_format)
    else:
        name = os.fspath(source)
        content = open_content(fetch_input(name), name)
        edges, aliases = _read_file(content, selection, taxonomy_format, language)
    try:
        _check_id_variants(edges)
        taxonomy = Taxonomy(edges, aliases=_drop_ambiguous_aliases(aliases))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    taxonomy.scheme = identify_scheme(taxonomy)
    # JEL is identified by its English headings, which a SKOS file has besides those in `language`.
    is_translated = language != "en" and name.lower().endswith(_RDF_SUFFIXES)
    if is_translated and len(taxonomy) < 2 * len(load_jel_taxonomy()):
        taxonomy.scheme = load_taxonomy(source).scheme
    return taxonomy


def _build_selection(columns: Sequence[str]) -> records.ColumnSelection:
    assigned: dict[str, tuple[str, ...]] = {}
    for key, _, name in (pair.partition("=") for pair in columns):
        assigned[key] = (*assigned.get(key, ()), normalize_column_name(name))
    specs = {key: ColumnSpec(names, MergePolicy.CONCATENATE) for key, names in assigned.items()}
    return records.ColumnSelection(_COLUMN_SPECS | specs, ("id", "parent"), keep_all=True)


def _drop_ambiguous_aliases(aliases: Iterable[_Alias]) -> dict[str, list[str]]:
    meanings: dict[str, set[tuple[str, ...]]] = {}
    for alias, node_ids in aliases:
        meanings.setdefault(alias, set()).add(tuple(node_ids))
    return {alias: list(min(rows)) for alias, rows in sorted(meanings.items()) if len(rows) == 1}


def _read_file(
    content: FileContent,
    selection: records.ColumnSelection,
    taxonomy_format: str | None,
    language: str,
) -> tuple[list[_Edge], list[_Alias]]:
    content.check_supported()
    if content.suffix in _RDF_SUFFIXES:
        from hdlflow.taxonomy.skos import read_skos

        return read_skos(content, language)
    is_text = content.suffix in PLAIN_TEXT_SUFFIXES
    is_table = _is_table(content, selection) if is_text else content.suffix in TABLE_READERS
    if is_table:
        return _read_table(content.name, read_table(content, selection), selection, taxonomy_format)
    return _read_lines(content, taxonomy_format), []


def _is_table(content: FileContent, selection: records.ColumnSelection) -> bool:
    _, first_line = next(content.iter_nonblank_lines(), (0, ""))
    has_levels = bool(paths.find_level_columns(_split_cells(first_line)))
    return has_levels or has_header(content, selection)


def _split_cells(line: str) -> list[str]:
    """Return the non-empty cells of a line, which are separated by tabs, semicolons or commas."""
    delimiter = next((mark for mark in "\t;" if mark in line), ",")
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
    return [cell.strip() for cell in cells if cell.strip()]


def _read_lines(content: FileContent, taxonomy_format: str | None) -> list[_Edge]:
    """Read a text file without a header. Lines that start with # are comments."""
    raw_lines = [line for _, line in content.iter_nonblank_lines() if not line.startswith("#")]
    lines = [line.strip() for line in raw_lines]
    if not taxonomy_format and lines and _LSHTC_LINE_PATTERN.fullmatch(lines[0]):
        return _resolve_top_nodes(list(_iter_lshtc_edges(content)), drop_single_root=True)
    rows = [_split_cells(line) for line in lines]
    matches = [match for line in lines if (match := _ID_PREFIX_PATTERN.fullmatch(line))]
    ids, texts = [match[1] or match[2] or "" for match in matches], [match[3] for match in matches]
    if not taxonomy_format and lines and re.match(r"(?i)root\t", lines[0]):
        taxonomy_format = "children"
    has_cells = any(re.search(r"\t|[,;]\S", text) for text in texts)
    is_annif_vocabulary = all(match[2] for match in matches)
    if taxonomy_format in (None, "prefixes") and has_cells and not is_annif_vocabulary:
        raise InputError(
            f"{content.name} has no header with the columns id, parent and name; its first line is "
            f"{lines[0][:60]!r}. Name its columns with `taxonomy_columns`, as in id=Code. "
            "Without a header, set `taxonomy_format` to children or levels."
        )
    if taxonomy_format in ("children", "edges"):
        rows = [row if len(row) > 1 else row[0].split() for row in rows if row]
        edges = [(child, row[0], "") for row in rows for child in row[1:]]
        return _resolve_top_nodes(edges, drop_single_root=False)
    if taxonomy_format == "levels":
        has_ids = all(len(row) > 1 and row[0].isdigit() for row in rows)
        ids = [row.pop(0) if has_ids else "" for row in rows]
        return _build_path_edges(zip(ids, _unify_names(rows), strict=True), content.name)
    texts = [text.partition("\t")[0] for text in texts]
    if taxonomy_format == "paths" or (not taxonomy_format and _are_paths(texts)):
        return _build_path_edges(zip(ids, _split_paths(texts), strict=True), content.name)
    indents = [len(line.expandtabs()) - len(line.expandtabs().lstrip()) for line in raw_lines]
    if not taxonomy_format and len(set(indents)) > 1:
        node_paths = _unify_names(_iter_indented_paths(indents, texts))
        return _build_path_edges(zip(ids, node_paths, strict=True), content.name)
    nodes = [(node_id or text, text) for node_id, text in zip(ids, texts, strict=True)]
    return _build_list_edges(nodes, taxonomy_format, content.name)


def _iter_indented_paths(indents: list[int], names: list[str]) -> Iterator[list[str]]:
    """Yield each name's path. Its parent is the nearest name above it that is indented less."""
    stack: list[tuple[int, str]] = []
    for indent, name in zip(indents, names, strict=True):
        stack = [*(item for item in stack[:MAX_DEPTH] if item[0] < indent), (indent, name)]
        yield [ancestor for _, ancestor in stack]


def _iter_lshtc_edges(content: FileContent) -> Iterator[_Edge]:
    """Parse lines of a parent and a child, or of a full path from the top level."""
    for number, line in content.iter_nonblank_lines():
        if not _LSHTC_LINE_PATTERN.fullmatch(line):
            raise InputError(f"{content.name}, line {number}, should be a parent and a child id.")
        yield from ((child, parent, "") for parent, child in pairwise(line.split()))


def _read_table(
    source_name: str,
    sources: Iterable[records.RecordSource | records.SkippedInput],
    selection: records.ColumnSelection,
    taxonomy_format: str | None,
) -> tuple[list[_Edge], list[_Alias]]:
    table, skipped = records.collect_records(sources, selection)
    table = table.dropna(how="all")
    columns = select_columns(table, selection.specs)
    report = records.build_read_report(list(table), selection.specs, skipped)
    records.log_read_report(source_name, report)

    def get_texts(key: str) -> list[str]:
        cells = columns[key] if key in columns else [None] * len(columns)
        return [" ".join(" ".join(map(to_text, to_items(cell))).split()) for cell in cells]

    uris, names = get_texts("uri"), get_texts("name")
    ids = _fill_ids(get_texts("id"), uris)
    level_names = paths.find_level_columns(table)
    if selection.specs["level"] is not _COLUMN_SPECS["level"] or not level_names:
        level_names = report["columns"].get("level", [])
    if not taxonomy_format and "parent" in columns:
        taxonomy_format = "edges"
    elif not taxonomy_format and len(level_names) > 1:
        taxonomy_format = "levels"
    elif not taxonomy_format and ("path" in columns or _are_paths(names)):
        taxonomy_format = "paths"

    if taxonomy_format == "levels":
        level_rows = table[level_names if len(level_names) > 1 else list(table)].to_numpy()
        path_names = _unify_names(_fill_levels([list(map(to_text, row)) for row in level_rows]))
    elif taxonomy_format == "paths":
        path_names = _split_paths(get_texts("path") if "path" in columns else names)
    if taxonomy_format in ("levels", "paths"):
        edges = _build_path_edges(zip(ids, path_names, strict=True), source_name)
        ids = [node_id or "/".join(row) for node_id, row in zip(ids, path_names, strict=True)]
    else:
        ids = ids if any(ids) else names
        has_parents = taxonomy_format in ("edges", "children")
        has_ids = any(ids) or "id" in columns
        if not has_ids or (has_parents and "parent" not in columns):
            raise InputError(
                f"{source_name} has no {'parent' if has_ids else 'id'} column. Expected id, "
                f"parent and name; found: {records.format_column_names(table) or 'no columns'}. "
                "Name them with `taxonomy_columns`, as in id=Code,parent=Broader term."
            )
        if not all(ids):
            raise InputError(f"{format_location(columns.index[ids.index('')])}, has no id.")
        if has_parents:
            edges = _build_table_edges(ids, columns["parent"], names, uris)
        else:
            _check_no_parent_column(
                table[report["other_columns"]], ids, taxonomy_format, source_name
            )
            edges = _build_list_edges(
                list(zip(ids, names, strict=True)), taxonomy_format, source_name
            )
    spellings = [
        [uri, *synonyms.split("|")]
        for uri, synonyms in zip(uris, get_texts("synonyms"), strict=True)
    ]
    pairs = zip(ids, spellings, strict=True)
    return edges, [(alias.strip(), [node_id]) for node_id, row in pairs for alias in row if alias]


def _fill_ids(ids: list[str], uris: list[str]) -> list[str]:
    """Return `ids` or, where they are missing, the last parts of the URIs if those are unique."""
    local_names = [re.split("[/#]", uri.strip("<>/"))[-1] for uri in uris]
    filled = [node_id or name for node_id, name in zip(ids, local_names, strict=True)]
    is_unique = len(set(zip(filled, uris, strict=True))) == len(set(filled))
    return filled if is_unique else [node_id or uri for node_id, uri in zip(ids, uris, strict=True)]


def _build_table_edges(
    ids: list[str], parent_cells: Iterable[object], names: list[str], uris: list[str]
) -> list[_Edge]:
    """A parent is an id or, if no node has that id, a URI or a unique name."""
    spellings = [*zip(names, ids, strict=True), *zip(uris, ids, strict=True)]
    other_ids = _drop_ambiguous_aliases((text, [node_id]) for text, node_id in spellings if text)
    known_ids, edges = set(ids), []
    for node_id, cell, name in zip(ids, parent_cells, names, strict=True):
        for parent in map(to_text, to_items(cell) or [""]):
            if parent not in known_ids and parent in other_ids:
                parent = other_ids[parent][0]
            edges.append((node_id, parent, name))
    return _resolve_top_nodes(edges, drop_single_root=False)


def _check_no_parent_column(
    table: pd.DataFrame, ids: list[str], taxonomy_format: str | None, source_name: str
) -> None:
    """Raise InputError if an unused column holds ids, so that a hierarchy is not read as flat."""
    for name in [] if taxonomy_format else table:
        cells = list(map(to_text, table[name]))
        parents = {cell for cell, node_id in zip(cells, ids, strict=True) if cell != node_id}
        if (parents := parents - _ROOT_ALIASES) and parents <= set(ids):
            raise InputError(
                f"{source_name} has no parent column, and {name!r} holds ids. Set "
                f"`taxonomy_columns` to parent={name}, or `taxonomy_format` to flat."
            )


def _build_list_edges(
    nodes: list[tuple[str, str]], taxonomy_format: str | None, source_name: str
) -> list[_Edge]:
    """Build a flat taxonomy of (id, name) pairs, or one in which a parent's id is a prefix."""
    ids = {node_id for node_id, _ in nodes}
    # In outline numbering, a prefix ends at a dot: 1.10 is a sibling of 1.1, and not its child.
    is_outline = {"1", "1.1"} <= ids and all(map(_OUTLINE_NUMBER_PATTERN.fullmatch, ids))
    prefixed = []
    for node_id, name in nodes:
        lengths = range(len(node_id) - 1, 0, -1)
        prefixes = (node_id[:end] for end in lengths if not is_outline or node_id[end] == ".")
        prefixed.append((node_id, next(filter(ids.__contains__, prefixes), ""), name))
    children = [edge for edge in prefixed if edge[1]]
    if not taxonomy_format and len(children) > _MIN_PREFIXED_FRACTION * len(nodes):
        raise InputError(
            f"{source_name} has no parent column, and ids such as {children[0][0]!r} start with "
            "other ids. Set `taxonomy_format` to prefixes if those are parents, or else to flat."
        )
    if taxonomy_format == "prefixes" and not children:
        raise InputError(f"No id in {source_name} starts with another. Add a parent column.")
    if taxonomy_format == "prefixes":
        return prefixed
    return [(node_id, "", name) for node_id, name in nodes]


def _are_paths(texts: list[str]) -> bool:
    """Return whether half of `texts` are paths, or a path extends another of them."""
    rows = {tuple(row) for row in _split_paths(texts)}
    extension_count = sum(row[:-1] in rows for row in rows if row[1:])
    return paths.is_mostly_paths(texts) or 3 * extension_count > len(rows)


def _split_paths(texts: list[str]) -> list[list[str]]:
    separator = max(paths.PATH_SEPARATORS, key=lambda mark: sum(mark in text for text in texts))
    return _unify_names(paths.split_path(text, separator) for text in texts)


def _unify_names(node_paths: Iterable[list[str]]) -> list[list[str]]:
    """Give each node its first spelling, so that a variant does not become another node."""
    spellings: dict[tuple[str, ...], str] = {}
    unified = []
    for names in node_paths:
        keys = accumulate((_normalize_id(name),) for name in names[: MAX_DEPTH + 1])
        unified.append(list(map(spellings.setdefault, keys, names, strict=False)))
    return unified


def _normalize_id(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _fill_levels(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    """Yield each row's path. Empty cells before its first name repeat the row above."""
    previous: list[str] = []
    for row in rows:
        first = next((index for index, name in enumerate(row) if name), 0)
        previous = [*previous[:first], *filter(None, row)]
        yield previous


def _build_path_edges(node_paths: Iterable[_Path], source_name: str) -> list[_Edge]:
    """A node without an id of its own, such as an implied ancestor, has its path as its id."""
    ids: dict[tuple[str, ...], str] = {(): ""}
    for node_id, names in node_paths:
        for depth in range(1, len(names) + 1):
            ids.setdefault(tuple(names[:depth]), "")
        previous_id = ids[tuple(names)]
        if node_id and (not names or previous_id not in ("", node_id)):
            raise InputError(f"{source_name}: the id {node_id!r} has no path of its own.")
        ids[tuple(names)] = previous_id or node_id
    ids = {path: node_id or "/".join(path) for path, node_id in ids.items()}
    return [(node_id, ids[path[:-1]], path[-1]) for path, node_id in ids.items() if path]


def _resolve_top_nodes(edges: list[_Edge], drop_single_root: bool) -> list[_Edge]:
    """Give each top-level node a row with an empty parent.

    If some rows already have the root as their parent, other parents without a row are errors,
    which `Taxonomy` reports. Otherwise `edges` is a plain edge list, and they are the top level.
    """
    undefined = {parent for _, parent, _ in edges} - {node for node, _, _ in edges}
    roots = {parent for parent in undefined if parent.casefold() in _ROOT_ALIASES}
    if drop_single_root:
        roots = undefined if len(undefined) == 1 else set()
    if roots:
        return [(node, "" if parent in roots else parent, name) for node, parent, name in edges]
    return edges + [(node, "", "") for node in sorted(undefined)]


def _check_id_variants(edges: list[_Edge]) -> None:
    """Reject ids that differ only in case, Unicode form or a final period, unless names differ.

    Such a typo would silently split a node into two, each with some of its parents.
    """
    variants_by_key: dict[str, dict[str, str]] = {}
    for node, _, name in edges:
        variants = variants_by_key.setdefault(_normalize_id(node), {})
        for other_node, other_name in islice(variants.items(), 100):
            if other_node != node and (name == other_name or not name or not other_name):
                raise InputError(
                    f"The ids {other_node!r} and {node!r} appear to be the same node. Use one "
                    "spelling, or give them different names."
                )
        variants[node] = name or variants.get(node, "")
