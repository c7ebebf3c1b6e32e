"""The registry of document formats, which serves detection, reading and write-back."""

from itertools import islice

from hdlflow.corpus.formats.base import DocumentFormat, TableFormat
from hdlflow.corpus.formats.bibtex import BibtexFormat
from hdlflow.corpus.formats.plain_text import AnnifTsvFormat, FastTextFormat, LshtcFormat
from hdlflow.corpus.formats.redif import RedifFormat
from hdlflow.corpus.formats.ris import MedlineFormat, RisFormat, WosFormat, WosTableFormat
from hdlflow.io.content import FileContent
from hdlflow.io.table_readers import PLAIN_TEXT_SUFFIXES

# In detection order. To add a format, subclass LineFormat or ReadOnlyFormat and list it here.
FORMATS: tuple[DocumentFormat, ...] = (
    LshtcFormat(),
    FastTextFormat(),
    AnnifTsvFormat(),
    MedlineFormat(),
    RedifFormat(),
    RisFormat(),
    WosTableFormat(),
    WosFormat(),
    BibtexFormat(),
)

_FORMATS_BY_SUFFIX = {suffix: entry for entry in FORMATS for suffix in entry.suffixes}
ARCHIVE_PRIORITIES = {
    suffix: entry.archive_priority
    for suffix, entry in _FORMATS_BY_SUFFIX.items()
    if entry.archive_priority
}
_DETECTION_LINE_COUNT = 20


def detect_format(content: FileContent) -> DocumentFormat:
    """Return the format of a file, by its first lines if its suffix is generic, else by suffix.

    A file that matches none of `FORMATS` is a table.
    """
    content.check_supported()
    # Databases give the suffix .ris to any of their tagged formats.
    if content.suffix in (*PLAIN_TEXT_SUFFIXES, ".ris"):
        first_lines = list(islice(filter(str.strip, content.iter_lines()), _DETECTION_LINE_COUNT))
        for document_format in FORMATS:
            if document_format.matches_content(content.suffix, first_lines):
                return document_format
    return _FORMATS_BY_SUFFIX.get(content.suffix, TableFormat())
