"""The `predict` command: label documents in batches, and keep all their input columns."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path

import click
import pandas as pd

from hdlflow.commands.steps.models import (
    iter_input_locations,
    load_classifier,
    load_similar_index,
    resolve_columns,
)
from hdlflow.corpus.preprocessing import get_input_columns
from hdlflow.corpus.reading import DocumentBatches, Documents
from hdlflow.corpus.sources import resolve_source
from hdlflow.inference.classifier import Classifier
from hdlflow.inference.explanation import SimilarDocumentIndex
from hdlflow.inference.out_of_distribution import EMPTY_FLAG
from hdlflow.io.columns import deduplicate_column_names, normalize_column_name
from hdlflow.io.records import log_read_report
from hdlflow.io.remote import check_output, open_output, resolve_output
from hdlflow.io.table_writers import get_table_writer, has_written_columns, to_json_lines
from hdlflow.options import STANDARD_OUTPUT, DataSource, ModelSource, PredictionOptions
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.parallel import parallel_map

logger = logging.getLogger(__name__)


def run_predict(
    *,
    model: ModelSource,
    data: DataSource,
    columns: Sequence[str] | None,
    out: str | PathLike[str] | None,
    corpus: DataSource | None,
    options: PredictionOptions,
    overwrite: bool,
) -> pd.DataFrame | None:
    """Return a row for each document, or stream the rows to `out` and return None.

    All of `data` is validated before any row is written. If `out` is `STANDARD_OUTPUT`, the rows
    are printed as JSON Lines.
    """
    source = resolve_source(data)
    destination, writer = None, None
    if out and out != STANDARD_OUTPUT:
        destination = resolve_output(str(out))
        writer = get_table_writer(Path(destination))
        corpus_paths = [] if corpus is None else resolve_source(corpus).input_paths
        inputs = chain(source.input_paths, corpus_paths, iter_input_locations(model))
        check_output(destination, "out", inputs, _is_prediction_table, overwrite)
    classifier = load_classifier(model)
    batches = DocumentBatches(source, resolve_columns(source, columns, classifier), writer)
    log_read_report(source.path.name, batches.read_report)
    similar_index = load_similar_index(corpus, columns, classifier)
    # The batches have the standard column names, so the model must not map them again.
    classifier = replace(classifier, preprocessor=replace(classifier.preprocessor, columns=()))
    predict_batch = partial(_predict_batch, classifier, options, source.display_name, similar_index)
    tables = parallel_map(predict_batch, batches, max_threads=1, distributed=True)
    tables = _report_progress(tables, batches.row_count)
    if not out:
        return pd.concat(tables, ignore_index=True)
    if destination and writer:
        with open_output(destination) as temporary_path:
            writer(tables, temporary_path)
        logger.info(f"Wrote {destination}, with a row for each document: {batches.row_count:,}")
    else:
        for table in tables:
            click.echo("".join(to_json_lines(table)).encode(), nl=False)
    return None


def _is_prediction_table(path: Path) -> bool:
    """Recognize an earlier output. A table to which a user has appended a column is not one."""
    return has_written_columns(
        path,
        lambda columns: (
            {"labels", "names", "scores", "flag"} <= set(columns)
            and columns[0] == "id"
            and columns[-1] in ("flag", "source_file")
        ),
    )


def _predict_batch(
    classifier: Classifier,
    options: PredictionOptions,
    source_name: str,
    similar_index: SimilarDocumentIndex | None,
    documents: Documents,
) -> pd.DataFrame:
    """Return `id`, then the input's columns, then the predictions.

    An input column that has the name of an output column gets the prefix `given_`.
    """
    texts = documents.rows[["id", *get_input_columns(documents.rows.columns)]]
    predictions = classifier.predict_with_options(texts, options, source_name, similar_index)
    predictions = predictions.reset_index(drop=True)
    if len(documents.read_report["files"]) > 1:
        file_names = documents.table.index.get_level_values("file")
        predictions["source_file"] = pd.Series(file_names, dtype=object)
    id_columns = documents.read_report["columns"].get("id", ())
    redundant_columns = [name for name in id_columns if normalize_column_name(name) == "id"]
    inputs = documents.table.reset_index(drop=True).drop(columns=redundant_columns)
    inputs.columns = deduplicate_column_names(
        [f"given_{name}" if normalize_column_name(name) in predictions else name for name in inputs]
    )
    return pd.concat([predictions[["id"]], inputs, predictions.drop(columns="id")], axis=1)


def _report_progress(tables: Iterable[pd.DataFrame], row_count: int) -> Iterator[pd.DataFrame]:
    """Yield `tables` under a progress bar, then log the counts of unlabeled and flagged rows."""
    flagged_count = unlabeled_count = 0
    with create_progress_bar("Predicting", row_count, "documents") as progress_bar:
        for table in tables:
            has_labels = table["labels"].astype(bool)
            flagged_count += (~table["flag"].isin(["", EMPTY_FLAG])).sum()
            unlabeled_count += (~has_labels).sum()
            progress_bar.update(len(table))
            yield table
    if unlabeled_count:
        logger.info(f"No label was predicted for {unlabeled_count:,} of {row_count:,} documents")
    if flagged_count:
        logger.warning(
            f"{flagged_count:,} of {row_count:,} documents are out of distribution: see the "
            "`flag` column. They get labels, which are unreliable, only with `withhold` false."
        )
