"""The `review` command: serve the review page, or export or audit without it."""

import logging
import socket
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd

from hdlflow.annotation.documents import ReviewCorpus
from hdlflow.annotation.export import (
    ExportResult,
    export_decisions,
    get_export_suffix,
    select_export_paths,
)
from hdlflow.annotation.session import ReviewSession
from hdlflow.annotation.store import DecisionStore, LabelDecisions
from hdlflow.annotation.suggestions import (
    AUDIT_COLUMNS,
    Suggestion,
    SuggestionService,
    audit_labels,
    compute_suggestions,
    join_decisions,
)
from hdlflow.commands.steps.models import (
    describe_model,
    iter_input_locations,
    load_classifier,
    load_similar_index,
    resolve_columns,
)
from hdlflow.corpus.hashing import hash_texts
from hdlflow.corpus.sources import Source, resolve_source
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.io.content import strip_compression_suffix
from hdlflow.io.records import log_read_report
from hdlflow.io.remote import check_output, is_s3_uri, open_output, resolve_output
from hdlflow.io.table_writers import get_table_writer, has_written_columns
from hdlflow.options import DataSource, ModelSource
from hdlflow.runtime.console import suppress_logging

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewResult:
    """The result of `hdlflow.review`. An attribute is None unless its option was set."""

    exported: ExportResult | None = None
    audit: pd.DataFrame | None = field(default=None, repr=False)

    def __str__(self) -> str:
        lines = [str(self.exported)] if self.exported else []
        if self.audit is not None:
            lines.append(f"The audit has {len(self.audit):,} findings.")
        return "\n".join(lines) or "The review server has stopped."


def run_review(
    *,
    model: ModelSource,
    data: DataSource | None,
    columns: Sequence[str] | None,
    corpus: DataSource | None,
    decisions: str | None,
    out: str | None,
    export: bool,
    audit: str | None,
    port: int | None,
    browser: bool,
    overwrite: bool,
) -> ReviewResult:
    """Write the export or the audit if requested; otherwise serve the page until interrupted."""
    source = None if data is None else resolve_source(data)
    classifier = load_classifier(model)
    if not classifier.preprocessor.reads_text:
        raise InputError("`model` was trained on sparse features; a review requires text.")
    task = None
    if source:
        data_columns = resolve_columns(source, columns, classifier)
        task = _ReviewTask(
            data, source, data_columns, classifier, decisions, out, model, corpus, overwrite
        )
        if export or not audit:
            task.check_export_paths()
    if task and (export or audit):
        findings = task.write_audit(audit) if audit else None
        return ReviewResult(task.write_export() if export else None, findings)
    with _create_listener(port) as listener:
        service = SuggestionService(classifier, load_similar_index(corpus, columns, classifier))
        _serve_page(listener, describe_model(model), service, task, browser)
    return ReviewResult()


@dataclass(frozen=True)
class _ReviewTask:
    """The data under review, with the options that locate its decisions and its export."""

    data: DataSource | None
    source: Source
    columns: Sequence[str] | None
    classifier: Classifier
    decisions: str | None
    out: str | None
    model: ModelSource
    similar_corpus: DataSource | None
    overwrite: bool

    @cached_property
    def corpus(self) -> ReviewCorpus:
        corpus = ReviewCorpus.read(self.source, self.columns, self.classifier.taxonomy)
        log_read_report(self.source.path.name, corpus.content.read_report)
        return corpus

    @cached_property
    def suggestions(self) -> list[Suggestion]:
        return compute_suggestions(self.classifier, self.corpus.texts, use_cache=True)

    @cached_property
    def overlap_warning(self) -> str:
        """A warning if the model was fitted on some of the documents, otherwise ""."""
        texts = [suggestion.cleaned_text for suggestion in self.suggestions]
        hashes = hash_texts(texts, self.classifier.preprocessor.uses_legacy_hashes)
        overlap_count = np.isin(hashes, self.classifier.provenance.fitted_hashes).sum()
        if not overlap_count:
            return ""
        return (
            f"The model was trained on {overlap_count:,} of these documents. It tends to repeat "
            "their labels, so it is overconfident on them, and an audit finds few of their errors."
        )

    @property
    def _base_path(self) -> Path:
        """The data's path, or a name in the working directory if it is not the user's own file."""
        path = self.source.path
        if isinstance(self.data, pd.DataFrame) or self.source.origin in ("sample", "nber"):
            return Path(self.source.name).absolute()
        if is_s3_uri(str(self.data)):
            return Path(path.name).absolute()
        path = path.parent if self.source.is_prepared else path
        return path.resolve() if path.is_dir() else path

    @property
    def store_path(self) -> Path:
        if self.decisions:
            return _resolve_local_output(self.decisions, "decisions")
        return Path(f"{self._base_path}.review.sqlite")

    @cached_property
    def export_path(self) -> Path:
        suffix, path, base_path = get_export_suffix(self.source), self.source.path, self._base_path
        if not self.out:
            stem = base_path.name if path.is_dir() else strip_compression_suffix(base_path).stem
            return base_path.with_name(f"{stem}-reviewed{suffix}")
        export_path = _resolve_local_output(self.out, "out")
        if not export_path.name.endswith(suffix):
            raise InputError(f"`out` must end in {suffix}, the input's format, got {self.out}.")
        if path.is_dir() and export_path.resolve().is_relative_to(path.resolve()):
            raise InputError(f"`out` must be outside {path}, because the export is a copy of it.")
        return export_path

    def check_export_paths(self) -> None:
        """Raise `InputError` if an export would replace an input."""
        for path in select_export_paths(self.export_path, self.source, self.overwrite):
            check_output(path, "out", self._iter_inputs(), lambda _: False, self.overwrite)

    def _iter_inputs(self) -> Iterator[Path | str]:
        yield from self.source.input_paths
        if self.similar_corpus is not None:
            yield from resolve_source(self.similar_corpus).input_paths
        yield from iter_input_locations(self.store_path, self.model)

    def load_decisions(self, corpus: ReviewCorpus) -> dict[str, LabelDecisions]:
        """Read all decisions, and check them against the taxonomy and `corpus`."""
        decisions = DecisionStore(self.store_path).get_all_decisions()
        labels = {label for label_decisions in decisions.values() for label in label_decisions}
        if unknown_labels := labels - self.classifier.taxonomy.index.keys():
            raise InputError(
                f"{self.store_path} has decisions on {min(unknown_labels)!r}, which is not in this "
                "model's taxonomy. Use the model of that review, or another `decisions` path."
            )
        if stale_keys := decisions.keys() - {document.key for document in corpus.documents}:
            logger.warning(
                f"Reviewed documents that were removed or edited: {len(stale_keys):,}. "
                f"Their decisions remain in {self.store_path.name} and are not exported."
            )
        return decisions

    def write_export(self) -> ExportResult:
        """Write a copy of the data with the decisions applied."""
        export_path, taxonomy = self.export_path, self.classifier.taxonomy
        if not self.store_path.exists():
            raise InputError(f"There are no decisions to export: {self.store_path} does not exist.")
        # Read the data again, because it may have been edited while the page was open.
        corpus = ReviewCorpus.read(resolve_source(self.data), self.columns, taxonomy)
        self.check_export_paths()
        decisions = self.load_decisions(corpus)
        return export_decisions(corpus, taxonomy, decisions, export_path, self.overwrite)

    def write_audit(self, location: str) -> pd.DataFrame:
        """Write the audit table to `location`, and return it."""
        destination = resolve_output(location)
        writer = get_table_writer(Path(destination))
        check_output(destination, "audit", self._iter_inputs(), _is_audit_table, self.overwrite)
        if not any(document.source_labels for document in self.corpus.documents):
            raise InputError(f"{self.source.display_name} has no labels to audit.")
        if self.overlap_warning:
            logger.warning(self.overlap_warning)
        decisions = self.load_decisions(self.corpus) if self.store_path.exists() else {}
        findings = audit_labels(self.classifier, self.corpus.documents, self.suggestions)
        table = join_decisions(findings, decisions).drop(columns="key")
        with open_output(destination) as temporary_path:
            writer([table], temporary_path)
        return table


def _is_audit_table(path: Path) -> bool:
    return has_written_columns(path, lambda columns: columns == AUDIT_COLUMNS)


def _resolve_local_output(location: str, option_name: str) -> Path:
    path = resolve_output(location)
    if not isinstance(path, Path):
        raise InputError(f"`{option_name}` must be a local path, got {location}.")
    return path


def _create_listener(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise InputError(f"Cannot use port {port}: {error.strerror}.") from None
    # With Nagle's algorithm, each response waits 40 ms for the acknowledgment of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _serve_page(
    listener: socket.socket,
    model_name: str,
    service: SuggestionService,
    task: _ReviewTask | None,
    browser: bool,
) -> None:
    import uvicorn

    from hdlflow.annotation.app import create_app, create_session_router

    # Warm up, so that the first request does not pay for lazy initialization.
    service.suggest_labels(" ".join(service.taxonomy.names[:20]), "")
    metadata, routers = {"model": model_name}, []
    if task:
        metadata |= {"data": task.source.path.name, "out": str(task.export_path)}
        # Reading the decisions validates them before the review starts.
        task.load_decisions(task.corpus)
        store = DecisionStore(task.store_path)
        session = ReviewSession(service, task.corpus.documents, task.suggestions, store)
        routers.append(create_session_router(session, task.write_export))
        metadata["warning"] = task.overlap_warning
        logger.info(f"Decisions are saved in {task.store_path}")
    config = uvicorn.Config(create_app(metadata, service, *routers), log_config=None)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    logger.warning(f"Serving the review page at {url} (press Ctrl+C to stop)")
    if browser:
        Thread(target=webbrowser.open, args=[url], daemon=True).start()
    with suppress(KeyboardInterrupt), suppress_logging("uvicorn"):
        uvicorn.Server(config).run([listener])
