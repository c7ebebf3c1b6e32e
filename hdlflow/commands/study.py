"""The `study` command: every experiment of the HDLTex++ paper on one corpus."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from hdlflow.commands.steps.datasets import load_dataset
from hdlflow.commands.steps.models import iter_input_locations
from hdlflow.corpus.sources import resolve_source
from hdlflow.corpus.splits import TEST
from hdlflow.errors import InputError
from hdlflow.estimators.tuning import CandidateResult
from hdlflow.features.glove import fetch_word_vectors
from hdlflow.features.pretrained import fetch_graph
from hdlflow.io.remote import check_output, open_output, resolve_output
from hdlflow.io.storage import compute_digest, compute_file_digest
from hdlflow.options import DEFAULT_ENCODER, DataOptions
from hdlflow.reporting.study_tables import (
    build_convergence_table,
    build_paper_tables,
    is_rendered_study,
    render_markdown,
)
from hdlflow.tracking.runs import find_step_result, save_step_result, start_run

logger = logging.getLogger(__name__)

type TrainFunction = Callable[..., Any]


@dataclass(frozen=True)
class StudyResult:
    """The paper's tables by title, and the Markdown file that holds them."""

    run_id: str
    tables: dict[str, pd.DataFrame] = field(repr=False)
    file: Path | str

    def __str__(self) -> str:
        return f"{render_markdown(self.tables)}\nWrote {self.file}."


def run_study(
    options: DataOptions,
    params: Mapping[str, Any],
    train_svm: TrainFunction,
    train_hdltex: TrainFunction,
) -> StudyResult:
    """Run each experiment as a training run, skipping those that the store has finished.

    `params` has the values of the options of `hdlflow.study`.
    """
    destination = resolve_output(params["out"])
    if Path(destination).suffix.lower() != ".md":
        raise InputError(f"`out` must end in .md, got {params['out']!r}.")
    source = resolve_source(options.data)
    other_inputs = iter_input_locations(options.taxonomy, params["vectors"], params["encoder"])
    overwrite = params.get("overwrite", False)
    check_output(
        destination, "out", [*source.input_paths, *other_inputs], _is_study_file, overwrite
    )
    dataset = load_dataset(options, source)
    if dataset.get_labeled_rows(TEST).empty:
        raise InputError("The study reports test metrics, and the data has no test documents.")
    # Fetching both now also reports a missing one before hours of training.
    vectors_digest = fetch_word_vectors(params["vectors"], DEFAULT_ENCODER, 1).digest
    uses_encoder = any(features.startswith("bert") for features in params["features"])
    encoder_digest = compute_file_digest(fetch_graph(params["encoder"])) if uses_encoder else ""
    common = vars(options) | {name: params[name] for name in ("trials", "vectors")}
    common |= {"name": f"{dataset.name}-study", "promote": False}

    def run_step(train: TrainFunction, **settings: Any) -> list[CandidateResult]:
        is_bert = settings.get("features", "").startswith("bert")
        settings_json = json.dumps([options.seed, params["trials"], settings])
        features_digest = encoder_digest if is_bert else vectors_digest
        key = compute_digest(dataset.digest, features_digest, settings_json)
        stored = find_step_result(key)
        if stored is None:
            logger.info("\nStudy: " + ", ".join(f"{name}={settings[name]}" for name in settings))
            trained = train(**common, **settings, encoder=params["encoder"] if is_bert else None)
            outcomes = [
                {"chosen": candidate.params, "metrics": candidate.metrics}
                for candidate in trained.candidates
            ]
            stored = {"outcomes": outcomes}
            save_step_result(key, trained.run_id, stored)
        return [CandidateResult(entry["chosen"], entry["metrics"]) for entry in stored["outcomes"]]

    with start_run(f"study on {dataset.name}", params) as run:
        trees = {
            weighted: run_step(
                train_hdltex, architecture="all", weighted=weighted, epochs=params["epochs"]
            )
            for weighted in (True, False)
        }
        svms = {}
        grid = product(params["features"], (True, False), ("flat", "hierarchical"))
        for features, weighted, structure in grid:
            results = run_step(train_svm, features=features, structure=structure, weighted=weighted)
            svms[weighted, features, structure] = results[0]
        # The last step is the slowest, so the paper's tables are written before it.
        tables = build_paper_tables(svms, trees)
        _write_tables(tables, destination)
        weighted = max(trees, key=lambda key: trees[key][0].metrics["objective"])
        networks = trees[weighted][0].params["networks"]
        results = run_step(train_hdltex, architecture=networks, weighted=weighted, epochs="auto")
        tables |= build_convergence_table(results[0], weighted)
        _write_tables(tables, destination)
        run.log_text(render_markdown(tables), "study.md")
    return StudyResult(run.id, tables, destination)


def _is_study_file(path: Path) -> bool:
    return is_rendered_study(path.read_text("utf-8", errors="replace"))


def _write_tables(tables: dict[str, pd.DataFrame], destination: Path | str) -> None:
    with open_output(destination) as temporary_path:
        temporary_path.write_text(render_markdown(tables), encoding="utf-8")
