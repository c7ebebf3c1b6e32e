"""Detection of documents and paragraphs whose language differs from that of the corpus."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import batched
from typing import TYPE_CHECKING

from joblib import Parallel, delayed

from hdlflow.errors import InputError
from hdlflow.runtime.console import create_progress_bar

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

ANY_LANGUAGE = "any"

# Names and jargon mislead the identifier, so a foreign text needs a minimum length and odds.
_MIN_TEXT_BYTES = 40
_MIN_PARAGRAPH_LENGTH = 60
_MIN_ODDS = 50.0
_MAX_TEXT_LENGTH = 1500
# A text is accepted if its prefix is in the expected language. Titles are shorter than the prefix.
_PREFIX_LENGTH = 320
_NO_LANGUAGE = "zxx"
# A worker process takes one to two seconds to start and to load the identifier.
_MIN_TEXTS_FOR_PROCESSES = 25_000
_BATCH_SIZE = 1000
_PARAGRAPH_END = re.compile(r"\n(?:(?<=[.?!]\n)|(?<=[.?!]\s\n)|[ \t\r]{0,9}\n)|<(?i:p|br ?/?)>")


def detect_foreign_language(text: str, language: str) -> str | None:
    """Return the language code of `text` if it clearly differs from `language`, else None."""
    text = text[:_MAX_TEXT_LENGTH]
    if len(text.encode(errors="replace")) < _MIN_TEXT_BYTES:
        return None
    identifier = _load_identifier(language)
    if identifier.classify(text[:_PREFIX_LENGTH])[0] == language:
        return None
    probabilities = dict(identifier.rank(text))
    best: str = next(iter(probabilities))
    is_confident = probabilities[best] > _MIN_ODDS * probabilities[language]
    return best if is_confident and best != _NO_LANGUAGE else None


def detect_foreign_languages(texts: Iterable[str], count: int, language: str) -> list[str | None]:
    """Apply `detect_foreign_language` to `count` texts.

    A large corpus uses processes rather than threads, because the identifier holds the GIL.
    """
    if language == ANY_LANGUAGE:
        return [None] * count
    # An invalid `language` fails here, before any process starts.
    _load_identifier(language)
    batches = batched((text[:_MAX_TEXT_LENGTH] for text in texts), _BATCH_SIZE, strict=False)
    job_count = -1 if count >= _MIN_TEXTS_FOR_PROCESSES else 1
    parallel = Parallel(job_count, return_as="generator", idle_worker_timeout=1)
    languages: list[str | None] = []
    with create_progress_bar("Checking language", count, "documents") as progress_bar:
        for results in parallel(delayed(_detect_batch)(batch, language) for batch in batches):
            languages += results
            progress_bar.update(len(results))
    return languages


def remove_translations(abstract: str, language: str) -> tuple[str, list[str]]:
    """Return `abstract` without its foreign paragraphs, and the languages of those paragraphs.

    An abstract that has no paragraph in `language` is returned unchanged.
    """
    if language == ANY_LANGUAGE or ("\n" not in abstract and "<" not in abstract):
        return abstract, []
    paragraphs = _PARAGRAPH_END.split(abstract)
    candidates = [text for text in paragraphs if len(text.strip()) >= _MIN_PARAGRAPH_LENGTH]
    if len(candidates) < 2:
        return abstract, []
    languages = {text: detect_foreign_language(text.strip(), language) for text in candidates}
    if all(languages.values()) or not any(languages.values()):
        return abstract, []
    remaining = "\n".join(text for text in paragraphs if not languages.get(text))
    return remaining, sorted(set(filter(None, languages.values())))


def _detect_batch(texts: Iterable[str], language: str) -> list[str | None]:
    return [detect_foreign_language(text, language) for text in texts]


@cache
def _load_identifier(language: str) -> LanguageIdentifier:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    if language not in identifier.labels:
        raise InputError(f"`language` must be a code such as en or de, or any, not {language!r}.")
    return identifier
