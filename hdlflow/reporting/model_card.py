"""The model card: a Markdown description of a registered model version."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from hdlflow import __version__
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.preprocessing import MAX_TEXT_LENGTH
from hdlflow.corpus.splits import SPLITS, TRAIN
from hdlflow.inference.classifier import Classifier
from hdlflow.metrics.report import SUPPORT_BIN_EDGES
from hdlflow.reporting.tables import format_f1_table
from hdlflow.validation import format_option_value

_MAX_VALUE_LENGTH = 300
_SAMPLE_NOTE = "- The sample is model-written and model-labelled, so do not cite its metrics.\n"
_REFIT_NOTE = " The validation metrics were computed before the model was refitted on that split."


def render_model_card(
    *,
    classifier: Classifier,
    dataset: Dataset,
    origin: str,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
    run_id: str,
    run_path: str,
    max_request_documents: int,
    max_request_megabytes: int,
) -> str:
    """Describe a model's data, parameters, metrics and limitations.

    `origin` is the location of `dataset`, and `run_path` is the run's path in the MLflow UI.
    """
    taxonomy, support, provenance = classifier.taxonomy, classifier.support, classifier.provenance
    capabilities = classifier.model.capabilities
    split_sizes = " / ".join(f"{len(dataset.get_labeled_rows(split)):,}" for split in SPLITS)
    level_sizes = " / ".join(f"{count:,}" for count in np.bincount(taxonomy.levels)[1:])
    assignments = [f"{name}={_format_value(value)}" for name, value in params.items()]
    rare_count = np.count_nonzero((support > 0) & (support < SUPPORT_BIN_EDGES[1]))
    is_refitted = len(provenance.fitted_hashes) > len(provenance.split_hashes[TRAIN])
    score_note = "rank labels and are not probabilities"
    if capabilities.outputs_probabilities:
        error = metrics["validation/calibration_error"]
        score_note = f"are probabilities, with a validation calibration error of {error:.3f}"
    return f"""\
Trained by hdlflow {__version__} in [run {run_id}]({run_path}).

- **Data:** {_format_code(dataset.name)} from {_format_code(_format_value(origin))}, with digest \
`{dataset.digest}` and {split_sizes} training / validation / test documents. \
[Data report]({run_path}/artifacts/data/report.json).
- **Taxonomy:** {_format_code(_format_value(params["taxonomy"]))}, with digest \
`{taxonomy.digest}` and {level_sizes} nodes by level.
- **Parameters:** {", ".join(map(_format_code, assignments))}

```
{format_f1_table(metrics)}
```

**Limitations**

{_SAMPLE_NOTE if origin == "sample" else ""}\
- The thresholds were tuned on the validation split, so expect the test metrics on new documents.\
{_REFIT_NOTE if is_refitted else ""}
- {np.count_nonzero(support == 0):,} nodes have no training document and are \
{"predicted from their names only" if capabilities.predicts_unseen_nodes else "never predicted"}, \
and {rare_count:,} more have fewer than {SUPPORT_BIN_EDGES[1]}.
- Scores {score_note}. Text that is out of domain, or not in the training language \
({_format_code(classifier.preprocessor.language)}), is flagged, and may still get a label.
- A text is limited to {MAX_TEXT_LENGTH:,} characters, and a request to the served model to \
{max_request_documents:,} documents and {max_request_megabytes} MB.
"""


def _format_value(value: Any) -> str:
    """Format an option value. An absolute path is reduced to its name, since cards are shared."""
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    text = format_option_value(value)
    return (PurePath(text).is_absolute() and PurePath(text).name) or text


def _format_code(text: str) -> str:
    """Wrap user input in a code span, without the characters that could close the span."""
    return f"`{re.sub(r'[`\s]+', ' ', text)[:_MAX_VALUE_LENGTH]}`"
