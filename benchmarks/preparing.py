"""Time `prepare` with a cold cache on a corpus of the paper's size, in several input formats."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import pandas as pd

from benchmarks.corpora import CORPUS_DIRECTORY, read_raw_documents
from benchmarks.measure import build_isolated_environment, measure_command
from benchmarks.synthetic_corpus import NEAR_DUPLICATE_SUFFIX, generate_documents

REDIF_RECORDS_PER_FILE = 100


def _write_redif_archive(documents: pd.DataFrame, directory: Path) -> None:
    directory.mkdir()
    for start in range(0, len(documents), REDIF_RECORDS_PER_FILE):
        records = (
            f"Template-Type: ReDIF-Paper 1.0\nAuthor-Name: A. Writer\nTitle: {row.title}\n"
            f"Abstract: {row.abstract}\nCreation-Date: 2020-01\nFile-Format: application/pdf\n"
            f"Classification-JEL: {row.labels}\nHandle: {row.id}\n\n"
            for row in documents[start : start + REDIF_RECORDS_PER_FILE].itertuples()
        )
        (directory / f"{start:07}.rdf").write_text("".join(records), encoding="utf-8")


WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "parquet": lambda documents, path: documents.to_parquet(path),
    "csv": lambda documents, path: documents.to_csv(path, index=False),
    "jsonl.gz": lambda documents, path: documents.to_json(path, orient="records", lines=True),
    "redif": _write_redif_archive,
}


@click.command(help=__doc__)
@click.argument("corpus", type=CORPUS_DIRECTORY)
@click.option("--documents", "document_count", default=430_000, show_default=True)
@click.option("--format", "formats", type=click.Choice(WRITERS), multiple=True)
def main(corpus: Path, document_count: int, formats: tuple[str, ...]) -> None:
    """Print one JSON line for each format."""
    documents = generate_documents(read_raw_documents(corpus), document_count)
    for format_name in formats or WRITERS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            input_path = directory / f"papers.{format_name}"
            WRITERS[format_name](documents, input_path)
            command = ["hdlflow", "prepare", f"--data={input_path}", "--out=prepared"]
            usage = measure_command(command, directory, build_isolated_environment(directory))
            result = {
                "format": format_name,
                "seconds": round(usage.seconds),
                "gigabytes": round(usage.gigabytes, 2),
                **_count_near_duplicates(directory / "prepared"),
            }
            print(json.dumps(result), flush=True)


def _count_near_duplicates(prepared_directory: Path) -> dict[str, int]:
    """Count the synthetic near-duplicate pairs, and those whose rows are in different splits."""
    documents = pd.read_parquet(prepared_directory / "documents.parquet", columns=["id", "split"])
    groups = documents.groupby(documents["id"].str.removesuffix(NEAR_DUPLICATE_SUFFIX))["split"]
    split_counts = groups.nunique()[groups.size() == 2]
    return {
        "documents": len(documents),
        "near_duplicate_pairs": len(split_counts),
        "pairs_across_splits": int((split_counts > 1).sum()),
    }


if __name__ == "__main__":
    main()
