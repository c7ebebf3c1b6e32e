"""The result of a model comparison, as plain text and as an HTML page."""

from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import Any, Self

import numpy as np
import pandas as pd
from jinja2 import Template

from hdlflow.corpus.splits import VALIDATION
from hdlflow.metrics.bootstrap import RESAMPLE_COUNT, Difference, PairedBootstrap
from hdlflow.metrics.classification import OBJECTIVE_NAMES

_MAX_LISTED_NODES = 8
_MAX_NAME_LENGTH = 50


@dataclass(frozen=True)
class ModelPair:
    """One candidate model compared with the baseline, model A.

    Attributes:
        label: The candidate's letter, such as "B".
        objective: The metric that the baseline was tuned for.
        overall: The difference in `objective`, averaged over the levels.
        levels: The differences for each level and F1 metric.
        frequencies: The differences in macro-F1 for each range of training support.
        nodes: The differences in F1 for each node that has a document, largest gain first.
    """

    label: str
    objective: str
    overall: Difference = field(repr=False)
    levels: pd.DataFrame = field(repr=False)
    frequencies: pd.DataFrame = field(repr=False)
    nodes: pd.DataFrame = field(repr=False)

    @classmethod
    def from_bootstrap(
        cls, label: str, bootstrap: PairedBootstrap, support: np.ndarray, objective: str
    ) -> Self:
        """Build the tables. `support` is the baseline's training support, of shape (n_nodes,)."""

        def to_columns(difference: Difference) -> dict[str, Any]:
            return {
                "A": difference.baseline,
                label: difference.candidate,
                "difference": difference.gain,
                "low": difference.low,
                "high": difference.high,
                "verdict": difference.conclusion,
            }

        levels = pd.DataFrame(
            {"level": level, "measure": metric_name} | to_columns(difference)
            for level, metric_name, difference in bootstrap.compare_by_level()
        )
        frequencies = pd.DataFrame(
            {"training documents": bin_name, "nodes": node_count} | to_columns(difference)
            for bin_name, node_count, difference in bootstrap.compare_by_support(support)
        )
        nodes = bootstrap.compare_by_node().rename(columns={"baseline": "A", "candidate": label})
        return cls(
            label, objective, bootstrap.compare_objective(objective), levels, frequencies, nodes
        )

    @property
    def summary(self) -> str:
        """The overall result in one sentence."""
        conclusion = self.overall.conclusion
        if conclusion not in ("better", "worse"):
            conclusion = "not clearly better or worse"
        metric_name = OBJECTIVE_NAMES[self.objective]
        return f"{self.label} is {conclusion} than A: mean {metric_name} is {self.overall}."

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the non-empty tables by title."""
        gains = self.nodes["difference"]
        outcomes = pd.DataFrame({"won": gains > 0, "lost": gains < 0, "tied": gains == 0})
        outcomes_by_level = outcomes.groupby(self.nodes["level"]).sum().reset_index()
        tables = {
            "By level": self.levels,
            "Macro-F1 by training support": self.frequencies,
            f"Nodes that {self.label} won and lost, by F1": outcomes_by_level,
            "Largest wins": self.nodes[gains > 0][:_MAX_LISTED_NODES],
            "Largest losses": self.nodes[gains < 0][::-1][:_MAX_LISTED_NODES],
        }
        return {title: table for title, table in tables.items() if len(table)}


@dataclass(frozen=True)
class Comparison:
    """The result of `hdlflow.compare`.

    Attributes:
        split: The split that the models were compared on.
        document_count: The number of documents in it.
        costs: The size and speed of each model.
        pairs: One entry for each model except the first.
        run_id: The MLflow run that holds the page, or "" if it could not be logged.
        page: How to open the page in the MLflow UI, or "".
    """

    split: str
    document_count: int
    costs: pd.DataFrame = field(repr=False)
    pairs: list[ModelPair] = field(repr=False)
    run_id: str = ""
    page: str = field(default="", repr=False)

    @property
    def caption(self) -> str:
        """A description of the documents and the confidence intervals."""
        note = " Thresholds were tuned on this split." if self.split == VALIDATION else ""
        return (
            f"On the same {self.document_count:,} documents (split: {self.split}). Low and high "
            f"bound the 95% interval of {RESAMPLE_COUNT:,} paired bootstrap resamples.{note}"
        )

    def __str__(self) -> str:
        sections = [_format_table(self.costs), self.caption]
        for pair in self.pairs:
            for title, table in pair.build_tables().items():
                sections.append(f"{title}\n{_format_table(table)}")
        sections.append("\n".join(pair.summary for pair in self.pairs))
        return "\n\n".join([*sections, f"HTML report: {self.page}"] if self.page else sections)

    def to_html(self) -> str:
        """Render a self-contained HTML page."""
        source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        return Template(source, autoescape=True).render(comparison=self, format_cell=_format_cell)


def _format_cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if column in ("difference", "low", "high"):
        return f"{value:+.3f}"
    # A comma precedes a unit, as in "size, MB".
    return f"{value:.1f}" if "," in column else f"{value:.3f}"


def _format_table(table: pd.DataFrame) -> str:
    cells = {column: [_format_cell(column, value) for value in table[column]] for column in table}
    if "name" in cells:
        cells["name"] = [
            shorten(name, _MAX_NAME_LENGTH, placeholder=" ...") for name in cells["name"]
        ]
    return pd.DataFrame(cells).to_string(index=False)
