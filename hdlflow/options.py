"""Every option's type, constraints and description, declared once.

The public functions and the estimators use these aliases in their signatures.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from hdlflow.errors import InputError
from hdlflow.validation import Option, format_option_value, get_logged_params

if TYPE_CHECKING:
    from pandas import DataFrame

    from hdlflow import Classifier, Taxonomy
    from hdlflow.estimators.base import TaxonomyClassifier

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"
PAPER_ENCODER = "google-bert/bert-base-uncased"
PAPER_FEATURES = ("glove-avg", "glove-max", "bert-avg", "bert-max")
DEFAULT_TAXONOMY = "jel"
PATHS_TAXONOMY = "paths"
STANDARD_OUTPUT = "-"
C_RANGE = (0.0001, 10_000)
MAX_COMPARED_MODELS = 20
MAX_LABELS = 1000
_OBJECTIVES = ("macro_f1", "micro_f1", "hier_f1")
_NETWORK_TYPES = ("cnn", "rnn", "dnn")
_COLUMN_NAMES = ("id", "title", "abstract", "text", "labels", "keywords", "split", "date", "group")
_TAXONOMY_COLUMN_NAMES = ("id", "parent", "name", "level", "path", "uri", "synonyms")
_NAMED_SEPARATORS = {"space": " ", "comma": ",", "tab": "\t"}
_MAX_PORT = 65_535


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _parse_location(value: Any) -> str:
    _require(isinstance(value, str) and value)
    return str(value)


def _parse_table(value: Any) -> Any:
    # By attribute, because importing pandas would slow down `hdlflow --help`.
    return value if hasattr(value, "set_axis") and value.ndim == 2 else _parse_location(value)


def _parse_taxonomy(value: Any) -> Any:
    return value if hasattr(value, "ancestor_matrix") else _parse_table(value)


def _parse_model(value: Any) -> Any:
    if hasattr(value, "predict_proba"):
        return value
    return _parse_location(
        str(value) if isinstance(value, PathLike) else getattr(value, "uri", value)
    )


def _parse_models(values: Sequence[Any]) -> tuple[Any, ...]:
    if len(values) == 1 and isinstance(values[0], list | tuple):
        values = values[0]
    if not 2 <= len(values) <= MAX_COMPARED_MODELS:
        count = len(values)
        raise InputError(f"compare takes 2 to {MAX_COMPARED_MODELS} runs or models, got {count}.")
    return tuple(map(_parse_model, values))


def _parse_columns(value: Any, names: Sequence[str] = _COLUMN_NAMES) -> tuple[str, ...]:
    mappings = []
    for pair in re.split(r"[,;](?=\s*\w+\s*=)", format_option_value(value)):
        name, separator, source_name = (part.strip() for part in pair.partition("="))
        _require(separator and name.lower() in names)
        mappings.append(f"{name.lower()}={source_name}")
    return tuple(mappings)


def _parse_separator(value: Any) -> str:
    # Values are stripped, so a space arrives as "".
    return _NAMED_SEPARATORS.get(str.lower(value), value) or " "


def _split_words(value: Any) -> list[str]:
    return re.split(r"[\s,]+", format_option_value(value).lower().strip(","))


def _parse_architecture(value: Any) -> str:
    words = _split_words(value)
    _require(words in (["shared"], ["all"]) or set(words) <= set(_NETWORK_TYPES))
    return ",".join(words)


def _parse_feature_list(value: Any) -> tuple[str, ...]:
    words = _split_words(value)
    _require(set(words) <= {"tfidf", *PAPER_FEATURES})
    return tuple(features for features in ("tfidf", *PAPER_FEATURES) if features in words)


def _parse_objective(value: Any) -> str:
    """Accept the metric's key or its name: hier_f1, hierarchical F1, hierarchical."""
    key = re.sub(r"archical|[\s_-]*f1$", "", str(value).lower()) + "_f1"
    _require(key in _OBJECTIVES)
    return key


def _parse_fraction(value: Any) -> float:
    """Accept 0.8, 0,8 and 80%."""
    text = str(value).replace(",", ".")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _parse_node_ids(value: Any) -> tuple[str, ...]:
    return (str(value),) if isinstance(value, str | int) else tuple(map(str, value))


def _parse_ray_address(value: Any) -> str:
    match = re.fullmatch(r"[\w.\[\]:-]+:([0-9]{1,5})", value)
    _require(match and int(match[1]) <= _MAX_PORT)
    return str(value)


def _declare_path(description: str) -> Option:
    return Option(description, parse=_parse_location, expected="a path", metavar="PATH")


def _declare_table(description: str, none_keyword: str = "auto") -> Option:
    expected = "a path or a DataFrame"
    return Option(description, None, _parse_table, expected, "PATH", none_keyword)


def _declare_model(description: str) -> Option:
    expected = "a model URI, a directory or a loaded model"
    return Option(description, parse=_parse_model, expected=expected, metavar="URI")


_DATA = (
    "The documents: a CSV, Excel, JSON, Parquet or fastText file, a bibliographic export, a "
    "directory or a prepared data set, local or at s3://; or `nber`, or `sample`."
)
_MODEL = "An MLflow model URI, such as models:/NAME@champion, or a model directory."

# Data

type DataSource = Annotated["str | PathLike[str] | DataFrame", _declare_table(_DATA)]
type Columns = Annotated[
    Sequence[str] | None,
    Option(
        "Maps columns with non-standard names, as in title=Headline,labels=Field.",
        parse=_parse_columns,
        expected=f"NAME=COLUMN pairs, where NAME is one of {', '.join(_COLUMN_NAMES)}",
        metavar="NAME=COLUMN,...",
        advanced=True,
    ),
]
type TaxonomySource = Annotated[
    "str | PathLike[str] | DataFrame | Taxonomy | None",
    Option(
        "`jel`, a table, a text file or a SKOS file, or `paths` to build it from the labels.",
        parse=_parse_taxonomy,
        expected="a name, a path, a DataFrame or a Taxonomy",
        metavar="PATH",
    ),
]
type TaxonomyFormat = Annotated[
    Literal["edges", "levels", "paths", "children", "prefixes", "flat"] | None,
    Option("The layout of the taxonomy file, if it is ambiguous.", advanced=True),
]
type TaxonomyColumns = Annotated[
    Sequence[str] | None,
    Option(
        "Maps the taxonomy's columns, as in id=Code,parent=Broader term.",
        parse=partial(_parse_columns, names=_TAXONOMY_COLUMN_NAMES),
        expected=f"NAME=COLUMN pairs, where NAME is one of {', '.join(_TAXONOMY_COLUMN_NAMES)}",
        metavar="NAME=COLUMN,...",
        advanced=True,
    ),
]
type LabelFormat = Annotated[
    Literal["list", "indicator", "levels"] | None,
    Option(
        "Whether a document has a list of labels, a 0 or 1 for each label, or the names of one "
        "path from the top down. It is needed only if that is ambiguous.",
        advanced=True,
    ),
]
type LabelSeparator = Annotated[
    str | None,
    Option(
        "The text between the labels in a cell, or `space`, `comma` or `tab`.",
        parse=_parse_separator,
        advanced=True,
    ),
]
type Language = Annotated[
    str,
    Option(
        "The language of the documents (en, de, ...), or `any`.",
        parse=str.lower,
        metavar="CODE",
        advanced=True,
    ),
]
type SplitBy = Annotated[
    Literal["random", "date"],
    Option("With `date`, the newest documents are the test split.", advanced=True),
]
type Seed = Annotated[int, Option("Seeds the split, the training and the search.", (0, 2**32 - 1))]
type DatasetOutput = Annotated[
    str | PathLike[str] | None,
    _declare_path("The output directory or s3:// URI; by default prepared/NAME."),
]

# Training

type Trials = Annotated[
    int, Option("The number of threshold trials. SVMs also try up to 5 values of C.", (1, 10_000))
]
type Objective = Annotated[
    str,
    Option(
        "The metric that the search maximizes and promotion compares, averaged over the levels. "
        "Macro-F1 favors rare labels; micro-F1 returns fewer and more precise ones.",
        parse=_parse_objective,
        expected=f"one of {', '.join(_OBJECTIVES)}",
        metavar=f"[{'|'.join(_OBJECTIVES)}]",
        advanced=True,
    ),
]
type Thresholds = Annotated[
    Literal["level", "node"] | None,
    Option(
        "One threshold per level or per node. By default per node for the ensemble and the cascade "
        "with macro_f1, otherwise per level.",
        advanced=True,
    ),
]
type ModelName = Annotated[
    str | None, Option("The registered model; by default the data's directory and file name.")
]
type Promote = Annotated[bool, Option("Whether the model may become the champion.", advanced=True)]
type RayAddress = Annotated[
    str | None,
    Option(
        "The head of a Ray cluster to distribute the work over.",
        parse=_parse_ray_address,
        expected="HOST:PORT",
        metavar="HOST:PORT",
        none_keyword="none",
        advanced=True,
    ),
]
type Weighted = Annotated[bool, Option("Whether rare classes have a higher weight in the loss.")]
type EncoderName = Annotated[
    str, Option("A transformer encoder: a Hugging Face name or a directory.", metavar="NAME")
]
type Vectors = Annotated[
    str,
    Option(
        "Word vectors: `glove` (downloaded), a GloVe text or zip file, or `encoder` for the "
        "encoder's token embeddings.",
        metavar="PATH",
    ),
]
type Features = Annotated[
    Literal["tfidf", "glove-avg", "glove-max", "bert-avg", "bert-max"],
    Option("TF-IDF, or word vectors or encoder states with average or max pooling."),
]
type Structure = Annotated[
    Literal["flat", "hierarchical", "cascade"],
    Option("One SVM per node, per edge, or per edge with calibrated probabilities."),
]
type Regularization = Annotated[
    float | None, Option("A fixed C; by default it is searched.", C_RANGE, advanced=True)
]
type SvmEncoderName = Annotated[
    str | None, Option("The encoder of the bert-* features; by default BERT-base.", metavar="NAME")
]
type CascadeLevels = Annotated[
    int | None,
    Option(
        "Cascade only: the number of levels to keep, counted from the leaves.",
        (1, 999),
        none_keyword="all",
        advanced=True,
    ),
]
type CascadeParents = Annotated[
    int | None,
    Option(
        "Cascade only: the number of most frequent parents to keep. With 0, every leaf is a child "
        "of the root.",
        (0, 10**9),
        none_keyword="all",
        advanced=True,
    ),
]
type Architecture = Annotated[
    str | Sequence[str],
    Option(
        "`shared` trains all nodes on one encoding. cnn,cnn,rnn trains one network per parent, by "
        "level; the last type repeats. `all` compares CNN and RNN combinations on three levels.",
        parse=_parse_architecture,
        expected=f"shared, all, or one of {', '.join(_NETWORK_TYPES)} per level",
        metavar="[shared|all|cnn,rnn,dnn]",
    ),
]
type Epochs = Annotated[int | None, Option("The number of epochs. The paper uses 1.", (1, 1000))]
type FineTuneEpochs = Annotated[
    int,
    Option(
        "The number of epochs of encoder fine-tuning. Needs PyTorch and 1,000 training documents.",
        (0, 100),
        advanced=True,
    ),
]
type Refit = Annotated[
    bool, Option("Whether to refit with the validation rows after tuning.", advanced=True)
]
type StudyFeatures = Annotated[
    str | Sequence[str],
    Option(
        "The features of the SVMs.",
        parse=_parse_feature_list,
        expected=f"a list of tfidf, {', '.join(PAPER_FEATURES)}",
        metavar="LIST",
    ),
]
type StudyOutput = Annotated[str | PathLike[str], _declare_path("The Markdown file to write.")]

# Prediction

type ModelSource = Annotated[
    "str | PathLike[str] | Classifier | TaxonomyClassifier", _declare_model(_MODEL)
]
type PredictionOutput = Annotated[
    str | PathLike[str] | None,
    _declare_path(
        "A .csv, .tsv, .xlsx, .json, .jsonl or .parquet file. By default the command prints JSON "
        "Lines, and the function returns a DataFrame."
    ),
]
type Corpus = Annotated[
    "str | PathLike[str] | DataFrame | None",
    _declare_table("Labelled documents in which to find similar ones for each label.", "none"),
]
type Precision = Annotated[
    float | None,
    Option(
        "Return only labels that reach this precision on validation data, such as 0.8.",
        (0.1, 0.99),
        _parse_fraction,
    ),
]
type TopK = Annotated[int | None, Option("Return exactly this many labels.", (1, MAX_LABELS))]
type MinLabels = Annotated[int | None, Option("Return at least this many labels.", (0, MAX_LABELS))]
type MaxLabels = Annotated[int | None, Option("Return at most this many labels.", (1, MAX_LABELS))]
type Evidence = Annotated[bool, Option("Add each label's path and supporting phrases. Slow.")]
type Withhold = Annotated[
    bool, Option("Whether flagged text gets no labels. With `precision` it never gets any.")
]
type Threshold = Annotated[
    float | None,
    Option("Return the labels with at least this probability.", (0.0001, 1), _parse_fraction),
]
type Exclude = Annotated[
    Sequence[str] | None,
    Option(
        "Never return these nodes or their descendants.",
        parse=_parse_node_ids,
        expected="a list of node ids",
        metavar="ID,...",
        none_keyword="none",
    ),
]
type Overwrite = Annotated[
    bool,
    Option(
        "Replace an existing file that is not an earlier output of this command.", advanced=True
    ),
]

# Evaluation, comparison and promotion

type EvaluatedModel = Annotated[
    "ModelSource | None", _declare_model(f"{_MODEL} By default the champion named after the data.")
]
type Split = Annotated[Literal["train", "validation", "test", "all"], Option("The rows to score.")]
type ComparedModel = Annotated[
    ModelSource,
    Option(
        f"2 to {MAX_COMPARED_MODELS} runs or models. The first is the baseline.",
        parse=_parse_models,
        expected="run ids, model URIs, directories or loaded models",
    ),
]
type ComparedSplit = Annotated[
    Literal["validation", "test"] | None,
    Option("The rows to compare on; by default test, if all models have them."),
]
type ComparedData = Annotated[
    "DataSource | None",
    _declare_table("Documents to score; by default the stored predictions are compared."),
]
type RegisteredModel = Annotated[
    ModelSource, _declare_model("A registered version, or with `rollback` the model's name.")
]
type Force = Annotated[bool, Option("Promote the version even if it is not better.")]
type Rollback = Annotated[bool, Option("Restore the previous champion.")]

# Review

type ReviewedData = Annotated[
    "DataSource | None", _declare_table("The documents to review, in any format of `predict`.")
]
type DecisionsPath = Annotated[
    str | PathLike[str] | None, _declare_path("The file of decisions; by default beside the data.")
]
type ExportOutput = Annotated[
    str | PathLike[str] | None,
    _declare_path("The file to export to; by default NAME-reviewed beside the data."),
]
type Export = Annotated[bool, Option("Export the decisions without opening the page.")]
type AuditOutput = Annotated[
    str | PathLike[str] | None,
    _declare_path("Write the probably missing and wrong labels to this table, without the page."),
]
type Port = Annotated[int | None, Option("The page's port; by default a free one.", (1, _MAX_PORT))]
type Browser = Annotated[bool, Option("Whether to open the page in a browser.")]


@dataclass(frozen=True)
class LabelOptions:
    """The validated options that say how a file's labels are written."""

    label_format: LabelFormat = None
    label_separator: LabelSeparator = None


@dataclass(frozen=True)
class DataOptions:
    """The validated options that select, clean and split a data set."""

    data: DataSource = "sample"
    columns: Columns = None
    taxonomy: TaxonomySource = DEFAULT_TAXONOMY
    language: Language = "en"
    split_by: SplitBy = "random"
    seed: Seed = 0
    label_format: LabelFormat = None
    label_separator: LabelSeparator = None
    taxonomy_format: TaxonomyFormat = None
    taxonomy_columns: TaxonomyColumns = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Select these options among the arguments of a public function."""
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def to_params(self) -> dict[str, Any]:
        """Return the values that a run logs."""
        return get_logged_params(DataOptions, vars(self))


@dataclass(frozen=True)
class PredictionOptions:
    """The validated options that select a document's labels, in every interface."""

    precision: Precision = None
    top_k: TopK = None
    min_labels: MinLabels = None
    max_labels: MaxLabels = None
    evidence: Evidence = False
    withhold: Withhold = True
    threshold: Threshold = None
    exclude: Exclude = None

    def __post_init__(self) -> None:
        if self.precision and (self.top_k or self.min_labels):
            raise InputError(
                "`precision` cannot be combined with `top_k` or `min_labels`, because it may "
                "return no labels. It can be combined with `max_labels`."
            )
        if self.threshold and (self.precision or self.top_k):
            raise InputError("`threshold` cannot be combined with `precision` or `top_k`.")
        if self.top_k and (self.min_labels or self.max_labels):
            raise InputError("`top_k` cannot be combined with `min_labels` or `max_labels`.")
        if self.max_labels and self.min_labels and self.min_labels > self.max_labels:
            raise InputError(
                f"`min_labels` ({self.min_labels}) exceeds `max_labels` ({self.max_labels})."
            )
