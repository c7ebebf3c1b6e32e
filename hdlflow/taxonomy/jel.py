"""The JEL classification, and parsers for JEL codes in fields, keywords and abstracts.

The codes and names in jel.tsv are the American Economic Association's. Y (miscellaneous) and A3
(collective works) are not subjects and are excluded, as in the HDLTex++ paper.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files

from hdlflow.taxonomy.hierarchy import Taxonomy

SCHEME = "jel"
_EXCLUDED_PREFIXES = ("Y", "A3")
# Other editions have retired codes, Y and A3, and some reworded headings.
_MIN_MATCHING_FRACTION = 0.85

# Codes in running text. An "announced" code follows a marker such as "JEL classification:".
_CODE = r"[A-RYZ]\d{1,3}\b"
_SEPARATOR = r"(?:[\s,;/&]|\band\b){1,6}"
_MARKER = r"\bJ\.?E\.?L\b\.?(?:[\s-]{0,2}(?:classifications?|codes?|numbers?|nos?\b\.?)){0,2}"
_ANNOUNCED_CODE = r"(?:(?i:[A-Z][ .]?\d{1,3}\b)|0\d\d\b|[A-Z](?=[,;)\]]|\.?\s?$))"
_ANNOUNCED_LIST = (
    rf"(?i:{_MARKER})[\s:.=\-–—(\[]{{0,6}}({_ANNOUNCED_CODE}(?:{_SEPARATOR}{_ANNOUNCED_CODE})*)"
)
# Without a marker, a single "G20" or "M2" is more likely a word than a code.
_FULL_CODE = r"\b[A-RYZ]\d\d\b"
_CODE_LIST = rf"{_FULL_CODE}(?:[\s,;/]{{1,3}}{_CODE})+"
_ISOLATED_CODE = rf"(?<=[(\[]){_FULL_CODE}(?=[)\]])|(?<=[.?!] ){_FULL_CODE}(?=\.?$)"
_CODES_IN_TEXT = re.compile(
    rf"[(\[]?(?:{_ANNOUNCED_LIST}|{_CODE_LIST}|{_ISOLATED_CODE})\.?[)\]]?\.?"
)
_CODE_PREFILTER = re.compile(r"[A-Z]\d|[Jj]\.?[Ee]\.?[Ll]")

# Codes in a label field or a keyword.
_LETTER = r"[^\W\d_]"
_LENIENT_CODE = rf"(?<!{_LETTER})[A-Za-z](?:\.? |[.-])?[0-9]{{1,4}}(?=\W|$|[A-Za-z][0-9])"
_FIELD_TOKEN = re.compile(
    rf"(?P<code>{_LENIENT_CODE})|(?P<separator>(?i:and)\b|\W)|(?P<number>[0-9]+\b)"
    r"|(?P<letter>(?<!\S)[A-Za-z](?=\.?(?:\s|$)))|(?P<word>\w+)"
)
_FIELD_DELIMITER = re.compile(rf"""[;,|\n()\[\]{{}}"]|(?<!{_LETTER})'|'(?!{_LETTER})""")
_TRAILING_CODE = re.compile(r"(?:^|(?<=[\s(]))([A-Z][0-9]{2}0?)\)?\.?$")
_KEYWORD_CODE = re.compile(rf"\b{_CODE}", re.IGNORECASE)


@cache
def load_jel_taxonomy() -> Taxonomy:
    """Return the built-in JEL taxonomy."""
    lines = files(__package__).joinpath("jel.tsv").read_text(encoding="utf-8").splitlines()
    entries = (line.split("\t") for line in lines if not line.startswith("#"))
    return Taxonomy(((code, code[:-1], name) for code, name in entries), SCHEME)


def is_jel(taxonomy: Taxonomy) -> bool:
    """Return whether JEL's label spellings and preprocessing apply to `taxonomy`."""
    return taxonomy.scheme == SCHEME


def identify_scheme(taxonomy: Taxonomy) -> str | None:
    """Return `SCHEME` if nearly all nodes of a user's taxonomy have JEL's id and heading, or None.

    A heading may have additional words, as in "Sports Economics: Other" for "Other".
    """
    jel = load_jel_taxonomy()
    match_count = sum(
        _get_words(jel.names[jel.index[code]]) <= _get_words(name)
        for code, name in zip(taxonomy.ids, taxonomy.names, strict=True)
        if code in jel.index
    )
    return SCHEME if match_count >= _MIN_MATCHING_FRACTION * len(taxonomy) else None


def matches_legacy_scheme(taxonomy: Taxonomy) -> bool:
    """Return whether format 1 treated `taxonomy` as JEL, which it also did by ids alone."""
    jel = load_jel_taxonomy()
    is_same_name = [
        jel.names[jel.index[code]].casefold() == name.casefold()
        for code, name in zip(taxonomy.ids, taxonomy.names, strict=True)
        if code in jel.index
    ]
    return 2 * len(is_same_name) > len(jel) or 2 * sum(is_same_name) > len(taxonomy)


def remove_codes(text: str) -> str:
    """Replace the JEL codes in `text`, and the markers that announce them, with spaces."""
    return _CODES_IN_TEXT.sub(" ", text) if _CODE_PREFILTER.search(text) else text


def remove_keyword_codes(keywords: str) -> str:
    """Return `keywords` without those that contain a JEL code or repeat the heading of one.

    An EconLit heading can span several keywords: "Money Supply; Credit; Money Multipliers E510".
    """
    if not (codes := _KEYWORD_CODE.findall(keywords)):
        return keywords
    taxonomy = load_jel_taxonomy()
    node_ids = filter(None, (_resolve_code(code, taxonomy) for code in set(codes)))
    name_words = _get_name_words(node_ids, taxonomy)
    return "; ".join(
        keyword
        for keyword in map(str.strip, re.split("[;,|]", keywords))
        if (words := _get_words(keyword))
        and 2 * len(words & name_words) <= len(words)
        and not _KEYWORD_CODE.search(keyword)
    )


def find_announced_codes(text: str) -> list[str]:
    """Return each code list that follows a JEL marker: "D82, H41" for "(JEL D82, H41)"."""
    return re.findall(_ANNOUNCED_LIST, text)


def parse_field(field: str, taxonomy: Taxonomy) -> list[tuple[str, str | None]] | None:
    """Split a label field into (token, node id) pairs, or return None if it contains no code.

    The node id is None for a token that is not a code in `taxonomy`. Node names that accompany
    their codes are dropped.
    """
    field = re.sub(rf"(?i:{_MARKER})", ";", unicodedata.normalize("NFKC", field))
    if not re.search(_LENIENT_CODE, field):
        return None
    segments = (" ".join(segment.split()) for segment in _FIELD_DELIMITER.split(field))
    tokens = [token for segment in segments for token in _tokenize_segment(segment)]
    # 023 is a typo for O23, unless other numbers indicate the numeric scheme used before 1991.
    is_numeric_scheme = any(kind == "number" and token[0] != "0" for kind, token in tokens)
    parsed = []
    for kind, token in tokens:
        node_id = None
        if kind in ("code", "letter"):
            node_id = _resolve_code(token, taxonomy)
        elif kind == "number" and not is_numeric_scheme and re.fullmatch("0[0-9]{1,3}", token):
            node_id = _resolve_code(f"O{token[1:]}", taxonomy, allow_parent=False)
        parsed.append((token, node_id))
    name_words = _get_name_words({node_id for _, node_id in parsed if node_id}, taxonomy)
    return [(token, node) for token, node in parsed if node or _get_words(token) - name_words]


def find_keyword_codes(keywords: Iterable[str], taxonomy: Taxonomy) -> list[str]:
    """Return the codes of keywords that are a code or, as in EconLit, a name and its code.

    "Vitamin B12" is neither, and "G20" as the only code is taken to mean the Group of Twenty.
    """
    codes = []
    for keyword in keywords:
        previous_segment = ""
        for segment in map(str.strip, re.split("[;,]", keyword)):
            if not (match := _TRAILING_CODE.search(segment)):
                previous_segment = segment
                continue
            node_id = _resolve_code(match[1], taxonomy)
            words = _get_words(segment[: match.start()]) - {"jel"}
            context = {word for word in words | _get_words(previous_segment) if len(word) > 3}
            previous_segment = ""
            if not words or not node_id or context & _get_name_words([node_id], taxonomy):
                codes.append(match[1])
    return [] if codes == ["G20"] else codes


def _tokenize_segment(segment: str) -> Iterator[tuple[str, str]]:
    """Yield (kind, token) pairs, where the kind is a group name of `_FIELD_TOKEN`."""
    tokens = [(str(match.lastgroup), match[0]) for match in _FIELD_TOKEN.finditer(segment)]
    if all(kind != "word" for kind, _ in tokens):
        yield from ((kind, token) for kind, token in tokens if kind != "separator")
        return
    # In prose, only the strict form is a code: "a 20" and "I" are not.
    for index, part in enumerate(re.split(r"\b([A-Z][0-9]{1,3})\b", segment)):
        if token := part.strip(" .:-–—>"):
            yield "code" if index % 2 else "word", token


def _resolve_code(token: str, taxonomy: Taxonomy, allow_parent: bool = True) -> str | None:
    """Return the node id of a code in any notation (F230, f.23), or None.

    With `allow_parent`, a retired code resolves to its parent: D03 to D0.
    """
    if not (match := re.fullmatch(r"([A-Z])[ .-]{0,2}([0-9]{0,2})0?", token.upper())):
        return None
    letter, digits = match.groups()
    code = letter + digits
    if code in taxonomy.index:
        return code
    current_codes = load_jel_taxonomy().index
    if not allow_parent or code in current_codes or code.startswith(_EXCLUDED_PREFIXES):
        return None
    # A0 and A00 mean the letter in general, although only some letters have such a code.
    parent = code[:2] if code[:2] in current_codes or digits.strip("0") else letter
    return parent if parent in taxonomy.index else None


def _get_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _get_name_words(node_ids: Iterable[str], taxonomy: Taxonomy) -> set[str]:
    """Return the words in the names of `node_ids` and of their ancestors."""
    paths = (taxonomy.get_ancestor_indices(taxonomy.index[node_id]) for node_id in node_ids)
    return _get_words(" ".join(taxonomy.names[node] for path in paths for node in path))
