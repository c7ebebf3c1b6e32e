"""The public functions. Each validates its options and runs the command of the same name.

Commands are imported on use, so that importing hdlflow loads no numerical library.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hdlflow import options as opt
from hdlflow.errors import InputError
from hdlflow.options import DataOptions, LabelOptions, PredictionOptions
from hdlflow.validation import get_logged_params, get_options, validate_options

if TYPE_CHECKING:
    from pandas import DataFrame

    from hdlflow.commands.evaluate import EvaluationResult
    from hdlflow.commands.prepare import PreparationResult
    from hdlflow.commands.review import ReviewResult
    from hdlflow.commands.steps.promotion import PromotionResult
    from hdlflow.commands.study import StudyResult
    from hdlflow.commands.train import TrainingResult
    from hdlflow.estimators.base import TaxonomyClassifier
    from hdlflow.inference.classifier import Classifier
    from hdlflow.reporting.comparison import Comparison


@validate_options
def prepare(
    *,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    taxonomy: opt.TaxonomySource = opt.DEFAULT_TAXONOMY,
    taxonomy_format: opt.TaxonomyFormat = None,
    taxonomy_columns: opt.TaxonomyColumns = None,
    language: opt.Language = "en",
    split_by: opt.SplitBy = "random",
    seed: opt.Seed = 0,
    out: opt.DatasetOutput = None,
) -> "PreparationResult":
    """Clean, deduplicate and split labelled documents, and write the data set.

    Training does the same, so run this only to inspect the result first. The result has the
    `directory`, the `dataset` and the `run_id`.
    """
    from hdlflow.commands.prepare import run_prepare

    with _enter_command():
        return run_prepare(DataOptions.from_values(locals()), out)


@validate_options
def train_svm(
    *,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    taxonomy: opt.TaxonomySource = opt.DEFAULT_TAXONOMY,
    taxonomy_format: opt.TaxonomyFormat = None,
    taxonomy_columns: opt.TaxonomyColumns = None,
    language: opt.Language = "en",
    split_by: opt.SplitBy = "random",
    seed: opt.Seed = 0,
    name: opt.ModelName = None,
    promote: opt.Promote = True,
    ray: opt.RayAddress = None,
    trials: opt.Trials = 100,
    objective: opt.Objective = "macro_f1",
    thresholds: opt.Thresholds = None,
    features: opt.Features = "tfidf",
    structure: opt.Structure = "cascade",
    weighted: opt.Weighted = True,
    c: opt.Regularization = None,
    encoder: opt.SvmEncoderName = None,
    vectors: opt.Vectors = "glove",
    levels: opt.CascadeLevels = None,
    parents: opt.CascadeParents = None,
) -> "TrainingResult":
    """Train, tune and register linear SVMs: the fastest model.

    The result has the `metrics`, the registered `model` with its `uri`, the `classifier`, the
    `promotion` and the `run_id`.
    """
    from hdlflow.estimators.svm import SvmClassifier

    return _train(train_svm, SvmClassifier, locals())


@validate_options
def train_hdltex(
    *,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    taxonomy: opt.TaxonomySource = opt.DEFAULT_TAXONOMY,
    taxonomy_format: opt.TaxonomyFormat = None,
    taxonomy_columns: opt.TaxonomyColumns = None,
    language: opt.Language = "en",
    split_by: opt.SplitBy = "random",
    seed: opt.Seed = 0,
    name: opt.ModelName = None,
    promote: opt.Promote = True,
    ray: opt.RayAddress = None,
    trials: opt.Trials = 100,
    objective: opt.Objective = "macro_f1",
    thresholds: opt.Thresholds = None,
    architecture: opt.Architecture = "shared",
    weighted: opt.Weighted = True,
    encoder: opt.EncoderName = opt.DEFAULT_ENCODER,
    vectors: opt.Vectors = "encoder",
    epochs: opt.Epochs = None,
) -> "TrainingResult":
    """Train, tune and register a tree of neural networks.

    The result is the same as that of `train_svm`.
    """
    from hdlflow.estimators.hdltex import HdltexClassifier

    return _train(train_hdltex, HdltexClassifier, locals())


@validate_options
def train_ensemble(
    *,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    taxonomy: opt.TaxonomySource = opt.DEFAULT_TAXONOMY,
    taxonomy_format: opt.TaxonomyFormat = None,
    taxonomy_columns: opt.TaxonomyColumns = None,
    language: opt.Language = "en",
    split_by: opt.SplitBy = "random",
    seed: opt.Seed = 0,
    name: opt.ModelName = None,
    promote: opt.Promote = True,
    ray: opt.RayAddress = None,
    trials: opt.Trials = 100,
    objective: opt.Objective = "macro_f1",
    thresholds: opt.Thresholds = None,
    encoder: opt.EncoderName = opt.DEFAULT_ENCODER,
    fine_tune: opt.FineTuneEpochs = 0,
    refit: opt.Refit = True,
) -> "TrainingResult":
    """Train, tune and register a stacked ensemble: the most accurate model.

    The result is the same as that of `train_svm`.
    """
    from hdlflow.estimators.ensemble import EnsembleClassifier

    return _train(train_ensemble, EnsembleClassifier, locals())


@validate_options
def evaluate(
    *,
    model: opt.EvaluatedModel = None,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    split: opt.Split = "test",
) -> "EvaluationResult":
    """Score a model on labelled documents, and log the metrics, tables and plots.

    The taxonomy and the language are the model's. The result has the `metrics`, the `report`, the
    `precisions` table and the `run_id`.
    """
    from hdlflow.commands.evaluate import run_evaluate

    label_options = LabelOptions(label_format, label_separator)
    with _enter_command():
        return run_evaluate(
            model=model, data=data, columns=columns, split=split, label_options=label_options
        )


@validate_options
def predict(
    *,
    model: opt.ModelSource,
    data: opt.DataSource,
    columns: opt.Columns = None,
    out: opt.PredictionOutput = None,
    corpus: opt.Corpus = None,
    ray: opt.RayAddress = None,
    precision: opt.Precision = None,
    top_k: opt.TopK = None,
    min_labels: opt.MinLabels = None,
    max_labels: opt.MaxLabels = None,
    evidence: opt.Evidence = False,
    withhold: opt.Withhold = True,
    threshold: opt.Threshold = None,
    exclude: opt.Exclude = None,
    overwrite: opt.Overwrite = False,
) -> "DataFrame | None":
    """Label the documents in a file.

    Each input row gives one output row: `id`, the input's columns, `labels`, `names`, `scores` and
    `flag`. With `out`, rows are written in batches and are not returned.
    """
    from hdlflow.commands.predict import run_predict

    options = PredictionOptions(
        precision, top_k, min_labels, max_labels, evidence, withhold, threshold, exclude
    )
    with _enter_command(ray):
        return run_predict(
            model=model,
            data=data,
            columns=columns,
            out=out,
            corpus=corpus,
            options=options,
            overwrite=overwrite,
        )


@validate_options
def review(
    *,
    model: opt.ModelSource,
    data: opt.ReviewedData = None,
    columns: opt.Columns = None,
    corpus: opt.Corpus = None,
    decisions: opt.DecisionsPath = None,
    out: opt.ExportOutput = None,
    export: opt.Export = False,
    audit: opt.AuditOutput = None,
    port: opt.Port = None,
    browser: opt.Browser = True,
    overwrite: opt.Overwrite = False,
) -> "ReviewResult":
    """Review suggested labels in a local web page, and export them.

    The page is served until the process is interrupted. `export` and `audit` run without it.
    """
    arguments = locals()
    from hdlflow.commands.review import run_review

    if data is None and (export or audit or out or decisions):
        raise InputError("`export`, `audit`, `out` and `decisions` require `data`.")
    with _enter_command():
        return run_review(**arguments)


@validate_options
def compare(
    *models: opt.ComparedModel,
    split: opt.ComparedSplit = None,
    data: opt.ComparedData = None,
    columns: opt.Columns = None,
) -> "Comparison":
    """Compare runs or models with the first, by a paired bootstrap on the same documents.

    Each model is a run id, a model URI such as models:/NAME/2, or a model directory. The result
    has `pairs`, each with the tables `levels`, `frequencies` and `nodes`.
    """
    from hdlflow.commands.compare import run_compare

    with _enter_command():
        return run_compare(models=models, split=split, data=data, columns=columns)


@validate_options
def promote(
    model: opt.RegisteredModel, *, force: opt.Force = False, rollback: opt.Rollback = False
) -> "PromotionResult":
    """Make a registered version the champion if it is better, or roll back.

    The model is a version such as models:/NAME/3, or with `rollback` the NAME. The result has
    `promoted` and the `reason`.
    """
    from hdlflow.commands.promote import run_promote

    if rollback and force:
        raise InputError("`force` cannot be combined with `rollback`.")
    if rollback and (not isinstance(model, str) or "/" in model.removeprefix("models:/")):
        raise InputError("`rollback` takes only the model name. To select a version, use `force`.")
    with _enter_command():
        return run_promote(model=model, force=force, rollback=rollback)


@validate_options
def study(
    *,
    data: opt.DataSource = "sample",
    columns: opt.Columns = None,
    label_format: opt.LabelFormat = None,
    label_separator: opt.LabelSeparator = None,
    taxonomy: opt.TaxonomySource = opt.DEFAULT_TAXONOMY,
    taxonomy_format: opt.TaxonomyFormat = None,
    taxonomy_columns: opt.TaxonomyColumns = None,
    language: opt.Language = "en",
    split_by: opt.SplitBy = "random",
    seed: opt.Seed = 0,
    trials: opt.Trials = 100,
    ray: opt.RayAddress = None,
    out: opt.StudyOutput = "study.md",
    features: opt.StudyFeatures = opt.PAPER_FEATURES,
    encoder: opt.EncoderName = opt.PAPER_ENCODER,
    vectors: opt.Vectors = "glove",
    epochs: opt.Epochs = 1,
    overwrite: opt.Overwrite = False,
) -> "StudyResult":
    """Rerun the experiments of the HDLTex++ paper, and write its Tables 4 to 8.

    `encoder` is for the bert-* features, `vectors` for the networks and the glove-* features, and
    `epochs` for the networks. The result has the `tables`, the `file` and the `run_id`.
    """
    params = get_logged_params(study, locals())
    from hdlflow.commands.study import run_study

    data_options = DataOptions.from_values(locals())
    with _enter_command(ray):
        return run_study(data_options, params, train_svm, train_hdltex)


@validate_options
def load(model: opt.ModelSource) -> "Classifier":
    """Load a model for prediction. Only its data is read; the code stored with it is not run."""
    from hdlflow.commands.steps.models import load_classifier

    return load_classifier(model)


def _train(
    function: Callable[..., Any], estimator_class: type[TaxonomyClassifier], values: dict[str, Any]
) -> TrainingResult:
    """Divide the option `values` of a training function between the data set and the estimator."""
    from hdlflow.commands.train import run_train

    data_options = DataOptions.from_values(values)
    estimator = estimator_class(**{name: values[name] for name in get_options(estimator_class)})
    params = get_logged_params(function, values)
    with _enter_command(values["ray"]):
        return run_train(estimator, data_options, values["name"], values["promote"], params)


@contextmanager
def _enter_command(ray_address: str | None = None) -> Iterator[None]:
    """Connect to a Ray cluster, and name S3 objects by URI instead of cache path in errors."""
    from hdlflow.io.remote import restore_s3_uris
    from hdlflow.runtime.cluster import connect_cluster

    try:
        with connect_cluster(ray_address):
            yield
    except InputError as error:
        error.args = (restore_s3_uris(error),)
        raise
