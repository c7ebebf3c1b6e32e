"""Time the paper's networks against a plain Keras baseline, on the same rows and word vectors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

import hdlflow
from benchmarks.corpora import CORPUS_DIRECTORY, load_corpus
from benchmarks.measure import call_with_timer, measure_seconds
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.language import ANY_LANGUAGE
from hdlflow.corpus.preprocessing import Preprocessor, join_text_columns
from hdlflow.corpus.splits import TEST, TRAIN, VALIDATION
from hdlflow.estimators.search import select_best_trial
from hdlflow.estimators.tuning import ThresholdTuner, TrainingData
from hdlflow.features.glove import fetch_word_vectors
from hdlflow.features.word_vectors import WordVectors
from hdlflow.inference.classifier import Classifier, predict_score_matrix
from hdlflow.inference.out_of_distribution import OutOfDistributionDetector
from hdlflow.metrics.classification import ConfusionCounts
from hdlflow.metrics.report import get_labeled_levels
from hdlflow.models.base import LabeledTexts
from hdlflow.models.hdltex.model import MAX_TOKENS, HdltexModel
from hdlflow.options import DEFAULT_ENCODER
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS
from hdlflow.runtime.console import configure_framework_logging, import_keras
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule

OBJECTIVE = "macro_f1"
TRIAL_COUNT = 100
SEED = 0


@dataclass(frozen=True)
class RunResult:
    """An implementation's timings, and its test predictions of shape `(n_documents, n_nodes)`."""

    training_seconds: float
    prediction_seconds: float
    y_pred: np.ndarray


@click.command(help=__doc__)
@click.argument("corpus", type=CORPUS_DIRECTORY)
@click.option(
    "--network-type",
    "network_types",
    multiple=True,
    default=["cnn", "rnn"],
    type=click.Choice(["cnn", "rnn"]),
)
@click.option(
    "--eval-documents",
    "eval_document_count",
    default=600,
    show_default=True,
    help="The maximum size of the validation split and of the test split. The baseline takes half "
    "an hour for a few thousand documents.",
)
@click.option("--epochs", default=1, show_default=True)
@click.option("--model", help="Time only the prediction of this trained model of CNNs and RNNs.")
@click.option("--branches", help="Use only the subtrees of these top-level nodes, such as E,F,G.")
def main(
    corpus: Path,
    network_types: list[str],
    eval_document_count: int,
    epochs: int,
    model: str | None,
    branches: str | None,
) -> None:
    """Print one JSON line for each network type, or one for `model`."""
    configure_framework_logging()
    import_keras()
    dataset = load_corpus(corpus)
    taxonomy = dataset.taxonomy
    if branches:
        taxonomy = _select_subtrees(taxonomy, branches.split(","))
    data = TrainingData(
        taxonomy,
        _sample_examples(dataset, taxonomy, TRAIN),
        _sample_examples(dataset, taxonomy, VALIDATION, eval_document_count),
        Preprocessor.from_taxonomy(taxonomy, ANY_LANGUAGE),
    )
    test = _sample_examples(dataset, taxonomy, TEST, eval_document_count)
    if model:
        print(json.dumps(_compare_prediction(hdlflow.load(model), data, test)))
        return
    word_vectors = fetch_word_vectors("encoder", DEFAULT_ENCODER, MAX_TOKENS)
    for network_type in network_types:
        result = _run_hdlflow(data, test, network_type, word_vectors, epochs)
        baseline = _run_baseline(data, test, [network_type], word_vectors, epochs)
        summary = {
            "network_type": network_type,
            "parents": len(taxonomy.child_edges),
            "documents": [len(data.train), len(test)],
            "training": _format_timings(result.training_seconds, baseline.training_seconds),
            "prediction": _format_timings(result.prediction_seconds, baseline.prediction_seconds),
            "macro_f1": _compute_f1_by_level(taxonomy, test.y_true, result.y_pred),
            "baseline_macro_f1": _compute_f1_by_level(taxonomy, test.y_true, baseline.y_pred),
        }
        print(json.dumps(summary), flush=True)


def _select_subtrees(taxonomy: Taxonomy, root_ids: list[str]) -> Taxonomy:
    roots = [taxonomy.index[node_id] for node_id in root_ids]
    nodes = np.flatnonzero(taxonomy.ancestor_matrix[:, roots].sum(axis=1))
    # The parent id of a top-level node is "".
    ids = {"", *(taxonomy.ids[node] for node in nodes)}
    return Taxonomy(row for row in taxonomy.to_rows() if ids.issuperset(row[:2]))


def _sample_examples(
    dataset: Dataset, taxonomy: Taxonomy, split: str, max_count: int | None = None
) -> LabeledTexts:
    """Sample up to `max_count` documents of `split` that have a label in `taxonomy`."""
    documents = dataset.get_labeled_rows(split).sample(frac=1, random_state=SEED)
    y_true = taxonomy.encode(taxonomy.index.keys() & labels for labels in documents["labels"])
    rows = np.flatnonzero(y_true.any(axis=1))[:max_count]
    return LabeledTexts(join_text_columns(documents.iloc[rows]), y_true[rows])


def _format_timings(seconds: float, baseline_seconds: float) -> dict[str, float]:
    return {
        "seconds": round(seconds, 1),
        "baseline_seconds": round(baseline_seconds, 1),
        "speedup": round(baseline_seconds / seconds, 1),
    }


def _compute_f1_by_level(taxonomy: Taxonomy, y_true: np.ndarray, y_pred: np.ndarray) -> list[float]:
    counts = ConfusionCounts.from_matrices(y_true, y_pred)
    level_nodes = map(taxonomy.get_level_nodes, get_labeled_levels(taxonomy, y_true))
    return [round(counts.select_nodes(nodes).macro_f1, 3) for nodes in level_nodes]


def _tune_thresholds(data: TrainingData, validation_scores: np.ndarray) -> ThresholdRule:
    tuner = ThresholdTuner(
        data,
        OBJECTIVE,
        per_node=False,
        trial_count=TRIAL_COUNT,
        seed=SEED,
        checkpoints=NO_CHECKPOINTS,
    )
    search = tuner.create_search(validation_scores, limit_label_count=False)
    return search.to_rule(select_best_trial(search.optimize(TRIAL_COUNT, SEED)))


def _compare_prediction(
    classifier: Classifier, data: TrainingData, test: LabeledTexts
) -> dict[str, object]:
    """Time a trained classifier. The baseline is untrained: its time is independent of weights."""
    model = classifier.model
    if not isinstance(model, HdltexModel) or "dnn" in model.network_types or not model.encoder:
        raise click.BadParameter(f"Expected CNNs and RNNs, got {model!r}.", param_hint="--model")
    seconds = measure_seconds(lambda: classifier.predict(test.texts))
    baseline = _run_baseline(data, test, model.network_types, model.encoder, epochs=0)
    timings = _format_timings(seconds, baseline.prediction_seconds)
    return {"network_types": model.network_types, "prediction": timings}


def _run_hdlflow(
    data: TrainingData, test: LabeledTexts, network_type: str, vectors: WordVectors, epochs: int
) -> RunResult:
    """Use the trainer, since timing an estimator would include validation scoring and tuning."""
    from hdlflow.models.hdltex.trainer import HdltexTrainer

    taxonomy, train, validation = data.taxonomy, data.train, data.validation
    architecture = (network_type,)
    trainer = HdltexTrainer(
        taxonomy,
        train,
        validation,
        weighted=True,
        epochs=epochs,
        seed=SEED,
        checkpoints=NO_CHECKPOINTS,
    )
    group, training_seconds = call_with_timer(
        lambda: trainer.fit_group(network_type, vectors, [architecture])
    )
    model = trainer.build_model(architecture, {network_type: group}).model
    scores = predict_score_matrix(model.predict_scores, validation.texts, len(taxonomy))
    rule = _tune_thresholds(data, scores)
    classifier = Classifier.from_model(
        model.with_cache(False),
        rule,
        preprocessor=data.preprocessor,
        objective=OBJECTIVE,
        train=train,
        validation=validation,
        validation_scores=scores,
        detector=OutOfDistributionDetector.fit([(train, validation.texts)]),
    )
    predictions, prediction_seconds = call_with_timer(lambda: classifier.predict(test.texts))
    return RunResult(training_seconds, prediction_seconds, taxonomy.encode(predictions["labels"]))


def _run_baseline(
    data: TrainingData,
    test: LabeledTexts,
    network_types: Sequence[str],
    vectors: WordVectors,
    epochs: int,
) -> RunResult:
    import keras

    from benchmarks.plain_keras import PlainKerasModel

    keras.utils.set_random_seed(SEED)
    model = PlainKerasModel(data.taxonomy, network_types, vectors)
    training_seconds = measure_seconds(lambda: model.fit(data.train, epochs))
    # This also traces every network, so that the timed prediction includes no tracing.
    rule = _tune_thresholds(data, model.predict_scores(data.validation.texts))
    y_pred, prediction_seconds = call_with_timer(
        lambda: rule.apply(model.predict_scores(test.texts))
    )
    return RunResult(training_seconds, prediction_seconds, y_pred)


if __name__ == "__main__":
    main()
