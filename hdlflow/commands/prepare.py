"""The `prepare` command: clean and split labeled documents, and write them as a data set."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from hdlflow.commands.steps.datasets import load_dataset, log_dataset
from hdlflow.commands.steps.models import iter_input_locations
from hdlflow.corpus.dataset import Dataset, check_output_directory
from hdlflow.corpus.sources import resolve_source
from hdlflow.corpus.splits import SPLITS
from hdlflow.io.remote import resolve_output
from hdlflow.options import DataOptions
from hdlflow.reporting.tables import build_imbalance_table, build_label_count_table
from hdlflow.tracking.runs import start_run


@dataclass(frozen=True)
class PreparationResult:
    """The prepared `dataset`, the `directory` or S3 URI that holds it, and its MLflow run."""

    directory: Path | str
    dataset: Dataset = field(repr=False)
    run_id: str

    def __str__(self) -> str:
        label_counts = build_label_count_table(self.dataset).to_string(index=False)
        imbalance = build_imbalance_table(self.dataset).to_string(index=False)
        return (
            f"Labels per document, in percent\n{label_counts}\n\n"
            f"Documents per node\n{imbalance}\n\n"
            f"Wrote {self.directory}, where changes.csv lists the changes to each row.\n"
            "Pass that directory as `data` to train on it."
        )


def run_prepare(options: DataOptions, out: str | PathLike[str] | None) -> PreparationResult:
    """Write the data set to `out`, by default prepared/NAME, and log it to a new run."""
    source = resolve_source(options.data)
    directory = resolve_output(out or f"prepared/{source.name}")
    check_output_directory(
        directory, [*source.input_paths, *iter_input_locations(options.taxonomy)]
    )
    dataset = load_dataset(options, source)
    with start_run(f"prepare {dataset.name}", options.to_params() | {"out": out}) as run:
        log_dataset(run, dataset, str(directory), "prepared")
        dataset.save(directory)
        sizes = {f"documents/{split}": len(dataset.get_labeled_rows(split)) for split in SPLITS}
        dropped_count = dataset.report["read"] - len(dataset.documents)
        run.log_metrics(sizes | {"documents/dropped": dropped_count})
    return PreparationResult(directory, dataset, run.id)
