"""Ablation study: the ensemble's validation metrics without each of its base models."""

import json
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.corpora import CORPUS_DIRECTORY, load_corpus, split_dataset
from hdlflow.estimators.ensemble import MAX_WINDOWS, WINDOW_TOKENS
from hdlflow.estimators.tuning import ThresholdTuner, TrainingData
from hdlflow.features.pretrained import fetch_encoder
from hdlflow.models.ensemble.base_models import BASE_SCORE_NAMES
from hdlflow.models.ensemble.model import StackingFeatureExtractor, StackingFeatures, run_stacker
from hdlflow.options import DEFAULT_ENCODER
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, Arrays, CheckpointStore
from hdlflow.runtime.console import configure_framework_logging, import_keras
from hdlflow.runtime.onnx_session import OnnxSession

# The base scores that each ablation removes.
ABLATIONS = {
    "none": (),
    "network": ("network",),
    "svm": ("svm",),
    "ridge": ("ridge",),
    "neighbors": ("neighbors",),
    "names": ("names", "paths", "name_terms"),
    "all-except-network": tuple(name for name in BASE_SCORE_NAMES if name != "network"),
}
COLUMNS_PER_BASE_SCORE = 3
SEED = 0


@click.command(help=__doc__)
@click.argument("corpora", nargs=-1, required=True, type=CORPUS_DIRECTORY)
@click.option("--encoder", default=DEFAULT_ENCODER, show_default=True)
@click.option("--fine-tune", default=0, show_default=True, help="Epochs of encoder fine-tuning.")
@click.option("--windows", "max_windows", default=MAX_WINDOWS, show_default=True)
@click.option("--without", "ablations", multiple=True, type=click.Choice(ABLATIONS))
@click.option(
    "--cache-directory",
    type=click.Path(path_type=Path),
    help="Where to store the stacking features, so that a later run reuses them.",
)
def main(
    corpora: list[Path],
    encoder: str,
    fine_tune: int,
    max_windows: int,
    ablations: list[str],
    cache_directory: Path | None,
) -> None:
    """Print one JSON line for each corpus and ablation."""
    configure_framework_logging()
    import_keras()
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache = CheckpointStore(cache_directory or Path(temporary_directory))
        for corpus in corpora:
            dataset = load_corpus(corpus)
            data, _ = split_dataset(dataset)
            store = cache.create_child(f"{dataset.digest} {encoder} {fine_tune} {max_windows}")
            compute = partial(_compute_features, data, encoder, fine_tune, max_windows, store)
            features = store.get_or_compute("features", compute)
            for ablation in ablations or ABLATIONS:
                scores = _predict_validation_scores(data, features, ABLATIONS[ablation])
                result = {"corpus": corpus.name, "without": ablation}
                print(json.dumps(result | _compute_metrics(data, scores)), flush=True)


def _compute_features(
    data: TrainingData,
    encoder_name: str,
    fine_tune_epochs: int,
    max_windows: int,
    checkpoints: CheckpointStore,
) -> Arrays:
    """Return the stacker's out-of-fold training data, and the validation rows' features."""
    from hdlflow.models.ensemble.trainer import EnsembleTrainer

    encoder = fetch_encoder(encoder_name, WINDOW_TOKENS, max_windows).with_cache(True)
    trainer = EnsembleTrainer(data.taxonomy, encoder, SEED, checkpoints)
    if fine_tune_epochs:
        trainer = trainer.with_fine_tuned_encoder(encoder_name, data.train, fine_tune_epochs)
    train_features, train_targets = trainer.compute_out_of_fold_features(data.train)
    extractor = StackingFeatureExtractor(trainer.fit_base_models(data.train, "training"))
    batches = list(extractor.iter_features(data.validation.texts))
    return {
        "train_features": train_features,
        "train_targets": train_targets,
        "rows": np.concatenate([batch.rows for batch in batches]),
        "nodes": np.concatenate([batch.nodes for batch in batches]),
        "values": np.concatenate([batch.values for batch in batches]),
    }


def _predict_validation_scores(
    data: TrainingData, features: Arrays, removed_names: tuple[str, ...]
) -> np.ndarray:
    """Fit a stacker without the base scores `removed_names`, on the same candidate nodes.

    Their columns are set to 0, since the stacker ignores columns that are constant in training.
    """
    from hdlflow.models.ensemble.trainer import fit_stacker

    is_removed = np.isin(BASE_SCORE_NAMES, removed_names).repeat(COLUMNS_PER_BASE_SCORE)
    train_features = features["train_features"].copy()
    train_features[:, np.flatnonzero(is_removed)] = 0
    stacker = OnnxSession(fit_stacker(train_features, features["train_targets"], SEED))
    validation = StackingFeatures(features["rows"], features["nodes"], features["values"])
    scores = np.zeros(data.validation.y_true.shape, np.float32)
    scores[validation.rows, validation.nodes] = run_stacker(stacker, validation)
    return data.taxonomy.cap_by_parents(scores)


def _compute_metrics(data: TrainingData, scores: np.ndarray) -> dict[str, float]:
    y_true = data.validation.y_true
    has_support = y_true.any(axis=0)
    average_precision = average_precision_score(y_true[:, has_support], scores[:, has_support])
    metrics = {"average_precision": average_precision}
    for key, per_node in (("macro_f1_by_node", True), ("macro_f1_by_level", False)):
        tuner = ThresholdTuner(
            data, "macro_f1", per_node, trial_count=1, seed=SEED, checkpoints=NO_CHECKPOINTS
        )
        metrics[key] = tuner.create_search(scores, limit_label_count=True).sweep().value
    return {key: round(float(value), 4) for key, value in metrics.items()}


if __name__ == "__main__":
    main()
