"""Text preprocessing for training and prediction, following section 3 of the HDLTex++ paper."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import pandas as pd

from hdlflow.corpus.language import ANY_LANGUAGE, remove_translations
from hdlflow.errors import InputError
from hdlflow.io.columns import normalize_column_name, to_items, to_text
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy import jel
from hdlflow.taxonomy.hierarchy import Taxonomy

# The LSHTC corpora have `index:value` pairs instead of text.
SPARSE_FEATURES = "sparse_features"
EXAMPLE_SPARSE_FEATURES = "8:1 18:2"
TEXT_COLUMNS = ("title", "abstract", "text", SPARSE_FEATURES)
# Keywords are model input, but do not identify a document. In a joined text they follow the
# separator, which occurs in no cleaned cell.
KEYWORDS = "keywords"
KEYWORD_SEPARATOR = "\n"
MAX_TEXT_LENGTH = 5_000_000

_HTML_ELEMENTS = """
a abbr acronym address area article aside audio b base bdi bdo big blockquote body br button canvas
caption center cite code col colgroup dd del details dfn dialog dir div dl dt em embed fieldset
figcaption figure font footer form frame frameset h1 h2 h3 h4 h5 h6 head header hgroup hr html i
iframe img input ins kbd label legend li link main map mark menu meta meter nav nobr noscript object
ol optgroup option output p param path picture pre progress q rp rt ruby s samp script section
select small source span strike strong style sub summary sup svg table tbody td textarea tfoot th
thead time title tr track tt u ul var video wbr
"""
_JATS_ELEMENTS = """
abbrev abstract alternatives alt-text attrib bold boxed-text break chem-struct def def-item def-list
disp-formula disp-quote email ext-link fig fn formula graphic inf inline-formula inline-graphic
italic kwd kwd-group list list-item monospace named-content overline related-article roman
sans-serif sc scp sec styled-content table-wrap term tex tex-math trans-abstract underline uri xref
"""
_MATHML_ELEMENTS = """
annotation annotation-xml maligngroup malignmark math menclose merror mfenced mfrac mi mmultiscripts
mn mo mover mpadded mphantom mprescripts mroot mrow ms mspace msqrt mstyle msub msubsup msup mtable
mtd mtext mtr munder munderover none semantics
"""
_ELEMENTS = frozenset((_HTML_ELEMENTS + _JATS_ELEMENTS + _MATHML_ELEMENTS).split())
# Elements whose end tag is optional or often missing. `List<B>` is not the element `b`.
_UNCLOSED_ELEMENT = re.compile(r"(?i:br|d[dt]|hr|li|p|su[bp]|t[dhr]|wbr)|[biu]|em")
# Namespaces of JATS, MathML, Elsevier and Microsoft Word, in which every name is an element.
_MARKUP_PREFIXES = ("jats", "mml", "ce", "o", "w", "st1")

# Bounded repetition keeps the matching time of every pattern linear in the text length.
_CODE_BLOCK = re.compile(r"<(script|style)\b[^<>]{0,500}>[^<]*</\1>|<!--[^<>]*-->", re.IGNORECASE)
_INLINE_TAG = re.compile(r"</?(?:sub|sup|i|b|u|em|strong)>", re.IGNORECASE)
# An attribute must have a value, so that "a<b and c>d" is not matched as a tag.
_TAG = re.compile(r"</?([A-Za-z][\w:-]{0,40})(?:\s{1,9}[\w:-]{1,40}\s?=[^<>]{0,2000})?\s?/?>")
_END_TAG = re.compile(r"</([\w:-]{1,41})")
# Eight digits exceed every code point already, and `int` rejects thousands of them.
_LONG_CHARACTER_REFERENCE = re.compile(r"&#(?=[0-9]{9})0*([0-9]{1,8})[0-9]*")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\xad\u200b\ufeff\ud800-\udfff]")
# Digits inside a word (CO2, COVID-19, 3D) are not matched.
_NUMBER = re.compile(r"\d(?<!\w\d)(?<![^\W\d]-\d)(?:[.,]?\d){0,40}+(?!\w)%?")
_DIGIT = re.compile(r"\d")
_ASCII_NON_DIGITS = bytes(code for code in range(128) if not chr(code).isdigit())
_LETTER = re.compile(r"[^\W\d_]")
_PLACEHOLDER_PHRASE = re.compile(
    r"(?:no abstract,? this is a discussion paper"
    r"|abstract in english is missing"
    r"|abstract missing\W{1,3}contribution appeared in the programme"
    r"|no abstract (?:is |was )?(?:available|provided|received)(?: for this \w+)?"
    r"|abstract (?:is )?(?:not available|unavailable)(?: for this \w+)?)\.?",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    r"\W*(?:none|null|nan|n/?a|n\.a|tba|tbd|not available|(?:no )?abstract|abstract missing)\W*",
    re.IGNORECASE,
)
_MAX_ITERATIONS = 6


@dataclass(frozen=True)
class Preprocessor:
    """Selects and cleans a model's input. Data sets and models store these settings.

    It removes markup, placeholder phrases and translated paragraphs.

    Attributes:
        language: Language code of the corpus, or "any" to keep translated paragraphs.
        removes_jel_codes: Whether JEL codes, which would leak the labels, are removed.
        reads_text: Whether the input is text. If False, it is sparse features.
        removes_numbers: Whether numbers are removed, and a text without letters counts as empty.
        reads_keywords: Whether the `keywords` column is part of the input.
        columns: The `columns` option of the training data, such as ("title=Headline",).
        strips_any_tag: Whether `<int>` is removed like an HTML element, as in format 1.
        uses_legacy_hashes: Whether text hashes ignore symbols and marks, as in format 1.
    """

    language: str = ANY_LANGUAGE
    removes_jel_codes: bool = False
    reads_text: bool = True
    removes_numbers: bool = False
    reads_keywords: bool = False
    columns: tuple[str, ...] = ()
    strips_any_tag: bool = False
    uses_legacy_hashes: bool = False

    @classmethod
    def from_taxonomy(
        cls, taxonomy: Taxonomy, language: str = ANY_LANGUAGE, reads_text: bool = True
    ) -> Self:
        """Create the preprocessor for documents that are labeled with `taxonomy`."""
        return cls(language, jel.is_jel(taxonomy), reads_text, removes_numbers=jel.is_jel(taxonomy))

    @classmethod
    def from_documents(
        cls,
        documents: pd.DataFrame,
        taxonomy: Taxonomy,
        language: str,
        columns: Sequence[str] | None = None,
    ) -> Self:
        """Create the preprocessor for raw training documents. It reads keywords if any has one."""
        base = cls.from_taxonomy(taxonomy, language, SPARSE_FEATURES not in documents)
        keywords = map(base._clean_keywords, documents.get(KEYWORDS, ()))
        reads_keywords = base.reads_text and any(keywords)
        return replace(base, reads_keywords=reads_keywords, columns=tuple(columns or ()))

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        """Create the preprocessor from a result of `to_manifest`."""
        return replace(cls(**manifest), columns=tuple(manifest["columns"]))

    def to_manifest(self) -> dict[str, Any]:
        """Return the JSON value that data sets and models store."""
        return asdict(self)

    def to_legacy(self, taxonomy: Taxonomy) -> Preprocessor:
        """Return the settings that format 1 had for the same documents."""
        if self.uses_legacy_hashes:
            return self
        return Preprocessor(
            self.language,
            jel.matches_legacy_scheme(taxonomy),
            self.reads_text,
            removes_numbers=True,
            strips_any_tag=True,
            uses_legacy_hashes=True,
        )

    @property
    def input_columns(self) -> list[str]:
        """The source columns that the model reads in addition to `id` and `TEXT_COLUMNS`."""
        standard = ("id", *TEXT_COLUMNS)
        keywords = [KEYWORDS] if self.reads_keywords else []
        pairs = (pair.partition("=") for pair in self.columns)
        names = [source for name, _, source in pairs if name in (*standard, *keywords)] + keywords
        return [
            name
            for name in dict.fromkeys(names)
            if name and normalize_column_name(name) not in standard
        ]

    def transform(self, documents: pd.DataFrame) -> list[str]:
        """Return the model input of each document: its cleaned text columns, joined."""
        return join_text_columns(self.clean_columns(documents))

    def clean(self, text: str) -> str:
        """Return the cleaned text, or "" if it has no content."""
        # Iterating to a fixed point gives a prepared text the same prediction as its original.
        for _ in range(_MAX_ITERATIONS):
            previous, text = text, self._clean_once(text)
            if text == previous:
                break
        return text

    def convert_texts(self, texts: Sequence[str], source: Preprocessor) -> list[str]:
        """Remove from joined texts that `source` cleaned what only this preprocessor removes."""
        if not self.reads_text or self == source:
            return list(texts)
        removes_words = (
            self.removes_numbers > source.removes_numbers
            or self.removes_jel_codes > source.removes_jel_codes
        )
        removes_tags = self.strips_any_tag > source.strips_any_tag

        def convert_text(text: str) -> str:
            parts: Iterable[str] = text.split(KEYWORD_SEPARATOR)[: 1 + self.reads_keywords]
            if removes_words or (removes_tags and "<" in text):
                parts = filter(None, map(self.clean, parts))
            return KEYWORD_SEPARATOR.join(parts)

        return list(map(convert_text, texts))

    def clean_columns(
        self,
        documents: pd.DataFrame,
        on_translation_removed: Callable[[int, list[str]], None] | None = None,
    ) -> pd.DataFrame:
        """Return `documents` with cleaned text columns, and with `keywords` only if it is read.

        `on_translation_removed(row_position, languages)` is called for each abstract from which
        paragraphs in other languages are removed.
        """
        columns = {name: documents[name].tolist() for name in get_text_columns(documents.columns)}
        for batch in iter_batches(len(documents), description="Cleaning"):
            for name, texts in columns.items():
                for row, text in enumerate(texts[batch], batch.start):
                    if name == "abstract":
                        text, languages = remove_translations(text, self.language)
                        if languages and on_translation_removed:
                            on_translation_removed(row, languages)
                    clean = " ".join(text.split()) if name == SPARSE_FEATURES else self.clean(text)
                    # Reusing an unchanged string keeps only one copy of it in memory.
                    texts[row] = text if clean == text else clean
        if KEYWORDS in documents and self.reads_keywords:
            keywords = list(map(self._clean_keywords, documents[KEYWORDS].tolist()))
            *_, last_column = columns.values()
            for row, cells in enumerate(zip(*columns.values(), strict=True)):
                # Keywords that are a document's only text also identify it.
                if not any(cells):
                    last_column[row], keywords[row] = keywords[row], ""
            columns[KEYWORDS] = keywords
        elif KEYWORDS in documents:
            documents = documents.drop(columns=KEYWORDS)
        return assign_object_columns(documents, **columns)

    def check_input_kind(self, documents: pd.DataFrame, source_name: str) -> None:
        """Raise InputError if `documents` has text and the model reads features, or vice versa."""
        if (SPARSE_FEATURES in documents) == self.reads_text:
            kinds = ("text", f"LSHTC `{SPARSE_FEATURES}`")
            expected, actual = kinds if self.reads_text else kinds[::-1]
            raise InputError(f"{source_name} has {actual}, but the model reads {expected}.")

    def to_frame(self, texts: Sequence[str]) -> pd.DataFrame:
        """Return `texts` as a DataFrame with the one input column that the model reads."""
        return pd.DataFrame({"text" if self.reads_text else SPARSE_FEATURES: texts})

    def _clean_keywords(self, cell: Any) -> str:
        text = "; ".join(filter(None, map(to_text, to_items(cell))))[:MAX_TEXT_LENGTH]
        if self.removes_jel_codes:
            text = jel.remove_keyword_codes(to_plain_text(text.replace("\n", ";")))
        return self.clean(text)

    def _clean_once(self, text: str) -> str:
        text = plain_text = to_plain_text(text, self.strips_any_tag)
        # Most texts match none of the patterns, and these checks are faster than a failed search.
        lowercase = text.lower()
        has_digits = (self.removes_numbers or self.removes_jel_codes) and _has_digits(text)
        if self.removes_jel_codes and (has_digits or "jel" in lowercase.replace(".", "")):
            text = jel.remove_codes(text)
        if "abstract" in lowercase:
            text = _PLACEHOLDER_PHRASE.sub(" ", text)
        if self.removes_numbers and has_digits:
            text = _NUMBER.sub(" ", text)
        if text != plain_text:
            text = _collapse_whitespace(text)
        has_content = not self.removes_numbers or _LETTER.search(text)
        return text if has_content and not _PLACEHOLDER.fullmatch(text) else ""


def migrate_preprocessing(
    taxonomy_rows: list[list[str]], language: str, reads_text: bool
) -> dict[str, Any]:
    """Return the manifest entries `taxonomy` and `preprocessor` of a format 1 model or data set."""
    taxonomy = Taxonomy(taxonomy_rows)
    preprocessor = Preprocessor(language, reads_text=reads_text).to_legacy(taxonomy)
    taxonomy.scheme = jel.SCHEME if preprocessor.removes_jel_codes else None
    return {"taxonomy": taxonomy.to_manifest(), "preprocessor": preprocessor.to_manifest()}


def to_plain_text(text: str, strips_any_tag: bool = False) -> str:
    """Return `text` in NFKC form without HTML, invisible characters and repeated whitespace."""
    if "&" in text:
        text = html.unescape(_LONG_CHARACTER_REFERENCE.sub(r"&#\1", text))
    text = unicodedata.normalize("NFKC", text if text.isprintable() else _INVISIBLE.sub("", text))
    if "<" in text:
        text = _CODE_BLOCK.sub(" ", text)
        text = _TAG.sub(" ", _INLINE_TAG.sub("", text)) if strips_any_tag else _strip_markup(text)
    return _collapse_whitespace(text)


def _strip_markup(text: str) -> str:
    """Remove the tags of HTML, JATS and MathML elements, but not `vector<int>` or `List<Label>`."""
    closed_names = {name.lower() for name in _END_TAG.findall(text)}

    def replace_tag(match: re.Match[str]) -> str:
        tag, name = match[0], match[1].lower()
        prefix, _, local_name = name.rpartition(":")
        is_element = local_name in _ELEMENTS or prefix in _MARKUP_PREFIXES
        is_type_argument = (
            tag == f"<{match[1]}>"
            and text[match.start() - 1 : match.start()].isalnum()
            and name not in closed_names
            and not _UNCLOSED_ELEMENT.fullmatch(match[1])
        )
        if is_type_argument or not is_element:
            return tag
        return "" if _INLINE_TAG.fullmatch(tag) else " "

    return _TAG.sub(replace_tag, text)


def _collapse_whitespace(text: str) -> str:
    # Fast path: the space is the only printable whitespace character.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def _has_digits(text: str) -> bool:
    candidates = text.encode(errors="replace").translate(None, _ASCII_NON_DIGITS).decode()
    return bool(_DIGIT.search(candidates))


def get_text_columns(column_names: Iterable[str]) -> list[str]:
    """Return the text columns among `column_names`, in the order of `TEXT_COLUMNS`."""
    present = set(column_names)
    return [name for name in TEXT_COLUMNS if name in present]


def get_input_columns(column_names: Iterable[str]) -> list[str]:
    """Return the text columns among `column_names`, followed by `keywords` if it is one."""
    present = set(column_names)
    return [name for name in (*TEXT_COLUMNS, KEYWORDS) if name in present]


def join_text_columns(documents: pd.DataFrame) -> list[str]:
    """Return the model input of each cleaned document: its joined texts, then its keywords."""
    texts = iter_joined_texts(documents)
    if KEYWORDS not in documents:
        return list(texts)
    pairs = zip(texts, documents[KEYWORDS].tolist(), strict=True)
    return [KEYWORD_SEPARATOR.join(filter(None, pair)) for pair in pairs]


def iter_joined_texts(documents: pd.DataFrame) -> Iterator[str]:
    """Yield the non-empty text columns of each document, joined by spaces, without keywords."""
    return (" ".join(filter(None, parts)) for parts in iter_text_cells(documents))


def iter_text_cells(documents: pd.DataFrame) -> Iterator[tuple[str, ...]]:
    """Yield the cells of the text columns, one tuple for each document."""
    columns = [documents[name].tolist() for name in get_text_columns(documents.columns)]
    return zip(*columns, strict=True)


def assign_object_columns(frame: pd.DataFrame, **columns: Iterable[object]) -> pd.DataFrame:
    """Like `DataFrame.assign`, but with dtype object, so that no cell is converted or copied."""
    series = {name: pd.Series(cells, frame.index, object) for name, cells in columns.items()}
    return frame.assign(**series)
