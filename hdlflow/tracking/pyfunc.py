"""The MLflow pyfunc wrapper of a classifier, and the fields that it reads."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from hdlflow import __version__
from hdlflow.corpus.documents import COLUMN_SPECS, build_column_specs
from hdlflow.corpus.preprocessing import KEYWORDS, SPARSE_FEATURES, Preprocessor
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.io.columns import normalize_column_name
from hdlflow.tracking.request_limits import (
    PARAM_NAMES,
    UNNAMED_COLUMN,
    build_frame_from_columns,
    check_evidence_limit,
    get_max_request_documents,
    install_request_validation,
)

# The signature lists it only so that rows of several unnamed cells are rejected, not truncated.
SECOND_UNNAMED_COLUMN = 1
# Words that are one edit from a text field, and are not misspellings of it.
_UNRELATED_FIELDS = ("consent", "contest", "context", "exit", "ext", "next", "test")
_MAX_COMPARED_LENGTH = 100


class PyfuncModel(PythonModel):
    """Serves the artifact `classifier`. Registered models import it as `hdlflow.PyfuncModel`."""

    def load_context(self, context: PythonModelContext) -> None:
        """Load the classifier and, inside a scoring server, install the request validation."""
        self._classifier = Classifier.load(context.artifacts["classifier"])
        if _parse_version(self._classifier.hdlflow_version) > _parse_version(__version__):
            raise InputError(
                f"The model needs hdlflow {self._classifier.hdlflow_version}, but this process has "
                f"imported {__version__}. Upgrade hdlflow, or load the model in a new process."
            )
        preprocessor = self._classifier.preprocessor
        self._text_column = "text" if preprocessor.reads_text else SPARSE_FEATURES
        text_fields = get_text_fields(preprocessor)
        specs = (*COLUMN_SPECS.values(), *build_column_specs(preprocessor.columns).values())
        other_fields = (alias for spec in specs for alias in spec.aliases)
        self._source_fields = {
            normalize_column_name(pair.partition("=")[2]) for pair in preprocessor.columns
        }
        self._known_fields = {*text_fields, *other_fields, *_UNRELATED_FIELDS}
        self._fields_by_variant = {
            variant: field for field in text_fields[::-1] for variant in _generate_variants(field)
        }
        self._max_documents = get_max_request_documents(self._classifier.model)
        install_request_validation(self._max_documents)

    def predict(
        self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None
    ) -> pd.DataFrame:
        """Predict for input that MLflow has converted according to the model's signature."""
        try:
            return self._predict_table(_expand_list_cells(model_input), params or {})
        except InputError as error:
            # The only exception whose message MLflow's server returns with status 400.
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def predict_documents(self, documents: pd.DataFrame, params: Mapping[str, Any]) -> pd.DataFrame:
        """Predict for a server's request, in which NaN marks a key that a document lacks.

        A source column of the model's `columns` replaces the default aliases for a whole table,
        so documents that lack one are predicted in a table without it.
        """
        fields = map(normalize_column_name, map(str, documents.columns))
        positions = np.flatnonzero([field in self._source_fields for field in fields])
        cells = documents.iloc[:, positions].to_numpy() if len(positions) else np.empty((0, 0))
        is_absent = cells != cells  # Unlike `isna`, this is false for None, which is JSON null.
        if not is_absent.any():
            return self._predict_table(documents, params)
        groups = []
        for pattern in np.unique(is_absent, axis=0):
            # The other rows are blanked, not removed, which keeps default ids and row numbers.
            rows = (is_absent == pattern).all(axis=1)
            table = documents.where(pd.Series(rows, documents.index), axis=0)
            table = table.drop(columns=documents.columns[positions[pattern]])
            if self._text_column not in table:
                table[self._text_column] = None
            groups.append(self._predict_table(table, params)[rows])
        return pd.concat(groups).sort_index()

    def _predict_table(self, documents: pd.DataFrame, params: Mapping[str, Any]) -> pd.DataFrame:
        """Call `Classifier.predict` with `params` as its options. A number 0 means unset.

        Raises InputError for an unknown parameter, or a field that misspells a text field.
        """
        if unknown := params.keys() - PARAM_NAMES:
            raise InputError(
                f"Unknown parameter `{min(unknown)}`. The parameters are: {', '.join(PARAM_NAMES)}."
            )
        options = {
            name: value
            for name, value in params.items()
            if name == "withhold" or value not in (0, "", [])
        }
        if options.get("evidence"):
            check_evidence_limit(len(documents), self._max_documents)
        self._check_fields(documents)
        if UNNAMED_COLUMN in documents:
            documents = documents.rename(columns={UNNAMED_COLUMN: self._text_column})
        return self._classifier.predict(documents, **options)

    def _check_fields(self, documents: pd.DataFrame) -> None:
        for field in documents.columns:
            # `spark_udf` pads its positional arguments with columns of missing values.
            if field == SECOND_UNNAMED_COLUMN and documents[[field]].notna().any(axis=None):
                raise InputError(
                    "The input has several columns without names. Name them, as in `title` and "
                    "`abstract`. In Spark, pass them as struct(...)."
                )
            name = normalize_column_name(str(field))
            if name in self._known_fields or len(name) > _MAX_COMPARED_LENGTH:
                continue
            if variants := _generate_variants(name) & self._fields_by_variant.keys():
                expected = self._fields_by_variant[max(sorted(variants), key=len)]
                raise InputError(f"Unknown field `{field}`. Did you mean `{expected}`?")


def get_text_fields(preprocessor: Preprocessor) -> list[str]:
    """Return the normalized names of the fields from which a model reads its input."""
    names = ["title", "abstract", "text"] if preprocessor.reads_text else [SPARSE_FEATURES]
    names += [KEYWORDS] if preprocessor.reads_keywords else []
    all_specs = (COLUMN_SPECS, build_column_specs(preprocessor.columns))
    aliases = (alias for specs in all_specs for name in names for alias in specs[name].aliases)
    return list(dict.fromkeys(aliases))


def _parse_version(version: str) -> list[int]:
    """Return the major, minor and patch numbers."""
    return [int(number) for number in re.findall("[0-9]+", version)[:3]]


def _generate_variants(name: str) -> set[str]:
    """Return `name` without underscores, and every deletion of one character from that.

    Two names share a variant if they differ by an insertion, a deletion, a substitution or a
    transposition.
    """
    name = name.replace("_", "")
    return {name[:index] + name[index + 1 :] for index in range(len(name) + 1)}


def _expand_list_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Undo MLflow's conversion of {"text": ["a", "b"]} to one row whose cells are lists."""
    if len(frame) != 1:
        return frame
    (cells,) = frame.to_numpy()
    if not (len(cells) and all(isinstance(cell, list) for cell in cells)):
        return frame
    # One document's keywords may be a list.
    if len(COLUMN_SPECS[KEYWORDS].find_matches(map(str, frame.columns))) == len(cells):
        return frame
    return build_frame_from_columns(dict(zip(frame.columns, cells, strict=True)))
