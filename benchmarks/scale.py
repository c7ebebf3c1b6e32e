"""Measure each family's training time and memory on a synthetic corpus, with a lookup encoder."""

import json
import tempfile
from pathlib import Path

import click
import pandas as pd

from benchmarks.corpora import CORPUS_DIRECTORY, read_raw_documents
from benchmarks.lookup_encoder import write_lookup_encoder
from benchmarks.measure import build_isolated_environment, measure_command
from benchmarks.synthetic_corpus import add_leaf_level, generate_documents

FAMILIES = ("svm", "hdltex", "ensemble")


@click.command(help=__doc__)
@click.argument("corpus", type=CORPUS_DIRECTORY)
@click.option("--documents", "document_counts", multiple=True, default=[43_000, 430_000], type=int)
@click.option("--family", "families", multiple=True, default=FAMILIES, type=click.Choice(FAMILIES))
@click.option(
    "--children",
    "child_count",
    default=0,
    help="Add this many children to every leaf. With 11, JEL has 10,228 nodes.",
)
def main(corpus: Path, document_counts: list[int], families: list[str], child_count: int) -> None:
    """Print one JSON line for each corpus size and command."""
    source = read_raw_documents(corpus)
    taxonomy = pd.read_csv(corpus / "taxonomy.csv", keep_default_na=False)
    if child_count:
        source, taxonomy = add_leaf_level(source, taxonomy, child_count)
    commands = {"prepare": ["--data=papers.parquet", "--taxonomy=taxonomy.csv", "--out=prepared"]}
    for family in families:
        encoder_options = [] if family == "svm" else ["--encoder=encoder"]
        commands[f"train-{family}"] = ["--data=prepared", f"--name={family}", *encoder_options]

    for document_count in document_counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            generate_documents(source, document_count).to_parquet(directory / "papers.parquet")
            taxonomy.to_csv(directory / "taxonomy.csv", index=False)
            write_lookup_encoder(directory / "encoder")
            environment = build_isolated_environment(directory)
            for command, options in commands.items():
                usage = measure_command(["hdlflow", command, *options], directory, environment)
                result = {
                    "documents": document_count,
                    "nodes": taxonomy["id"].nunique(),
                    "command": command,
                    "seconds": round(usage.seconds),
                    "gigabytes": round(usage.gigabytes, 1),
                }
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
