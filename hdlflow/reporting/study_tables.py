"""Tables 4 to 8 of the HDLTex++ paper, with F1 under the paper's threshold rule."""

import re
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

import pandas as pd

from hdlflow.estimators.tuning import CandidateResult

_STRUCTURES = ("flat", "hierarchical")


# The keys are (weighted, features, structure).
type SvmResults = Mapping[tuple[bool, str, str], CandidateResult]


def build_paper_tables(
    svms: SvmResults, trees: Mapping[bool, Sequence[CandidateResult]]
) -> dict[str, pd.DataFrame]:
    """Return Tables 4 to 8 by title. `trees` holds the HDLTex++ results by `weighted`."""
    return {
        "Table 4: training time in processor seconds": _build_time_table(svms, trees[True]),
        "Table 5: weighted SVMs": _build_svm_table(svms, weighted=True),
        "Table 6: weighted HDLTex++": _build_tree_table(trees[True]),
        "Table 7: unweighted SVMs": _build_svm_table(svms, weighted=False),
        "Table 8: unweighted HDLTex++": _build_tree_table(trees[False]),
    }


def build_convergence_table(tree: CandidateResult, weighted: bool) -> dict[str, pd.DataFrame]:
    """Return, by title, the table of the best HDLTex++ model after training to convergence."""
    weighting = "weighted" if weighted else "unweighted"
    return {f"The best tree, {weighting}, trained to convergence": _build_tree_table([tree])}


def render_markdown(tables: Mapping[str, pd.DataFrame]) -> str:
    """Render each table as a Markdown section under its title."""
    sections = []
    for title, table in tables.items():
        rows = [list(table.columns), ["---"] * table.shape[1]]
        for record in table.to_dict("records"):
            rows.append([_format_cell(str(column), value) for column, value in record.items()])
        sections.append(f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows))
    return "\n".join(sections)


def is_rendered_study(markdown: str) -> bool:
    """Return whether `markdown` consists of the study's tables, with no text added."""
    return markdown.startswith("## Table 4: training time") and all(
        line.startswith(("## ", "| ")) for line in markdown.splitlines() if line
    )


def _format_cell(column: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3f}" if column.endswith(("F1", "threshold")) else f"{value:g}"


def _get_levels(result: CandidateResult) -> list[int]:
    matches = (re.fullmatch(r"paper/test/l(\d+)_macro_f1", key) for key in result.metrics)
    return sorted(int(match[1]) for match in matches if match)


def _get_level_metrics(result: CandidateResult, level: int) -> dict[str, float]:
    return {
        "threshold": result.metrics[f"paper/l{level}_threshold"],
        "F1": result.metrics[f"paper/test/l{level}_macro_f1"],
        "hier. F1": result.metrics[f"paper/test/l{level}_hier_f1"],
    }


def _build_time_table(svms: SvmResults, trees: Sequence[CandidateResult]) -> pd.DataFrame:
    """Tabulate the weighted models' mean time for each level, in total and per classifier."""
    groups: dict[str, list[CandidateResult]] = {f"{structure} SVM": [] for structure in _STRUCTURES}
    for (weighted, _, structure), result in svms.items():
        if weighted:
            groups[f"{structure} SVM"].append(result)
    groups["HDLTex++"] = list(trees)
    rows = []
    for level in _get_levels(trees[0]):
        row: dict[str, float] = {"level": level}
        for name, results in groups.items():
            total = mean(
                result.metrics.get(f"training/l{level}_seconds", 0.0) for result in results
            )
            count = results[0].metrics.get(f"training/l{level}_classifiers", 1)
            row |= {f"{name} total": round(total, 1), f"{name} average": round(total / count, 3)}
        rows.append(row)
    return pd.DataFrame(rows)


def _build_svm_table(svms: SvmResults, weighted: bool) -> pd.DataFrame:
    rows = []
    for features in dict.fromkeys(features for _, features, _ in svms):
        for level in _get_levels(svms[weighted, features, "flat"]):
            row: dict[str, Any] = {"features": features, "level": level}
            for structure in _STRUCTURES:
                result = svms[weighted, features, structure]
                c = result.params.get(f"l{level}_c", result.params.get("best_c"))
                cells = {"C": c} | _get_level_metrics(result, level)
                row |= {f"{structure} {name}": value for name, value in cells.items()}
            rows.append(row)
    return pd.DataFrame(rows)


def _build_tree_table(trees: Sequence[CandidateResult]) -> pd.DataFrame:
    return pd.DataFrame(
        {"networks": result.params["networks"], "level": level} | _get_level_metrics(result, level)
        for result in sorted(trees, key=lambda result: str(result.params["networks"]))
        for level in _get_levels(result)
    )
