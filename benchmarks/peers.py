"""Evaluate a peer library with hdlflow's preprocessed training rows and threshold search."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hdlflow.corpus.splits import TEST, TRAIN, VALIDATION
from hdlflow.estimators.search import ThresholdSearch, select_best_trial
from hdlflow.estimators.tuning import TrainingData
from hdlflow.models.base import LabeledTexts
from hdlflow.thresholding.rule import ThresholdRule, compute_min_depth, compute_node_scales

PEER_SCRIPT = Path(__file__).with_name("peer_models.py")
TRIAL_COUNT = 100


@dataclass(frozen=True)
class PeerResult:
    """A peer's test predictions, of shape `(n_documents, n_nodes)`, and its timings.

    `seconds` has the keys "fit", "validation", "test" and "latency" (the median for one document).
    """

    y_pred: np.ndarray
    seconds: dict[str, float]


def run_peer(peer: str, peer_python: str, data: TrainingData, test: LabeledTexts) -> PeerResult:
    """Fit `peer` in a subprocess of the interpreter `peer_python`, and predict the test rows."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        texts = {TRAIN: data.train.texts, VALIDATION: data.validation.texts, TEST: test.texts}
        (directory / "texts.json").write_text(json.dumps(texts))
        np.save(directory / "y_true.npy", data.train.y_true)
        subprocess.run([peer_python, PEER_SCRIPT, peer, directory], check=True, stdout=sys.stderr)
        validation_scores = np.load(directory / f"{VALIDATION}.npy")
        test_scores = np.load(directory / f"{TEST}.npy")
        seconds = json.loads((directory / "seconds.json").read_text())
    return PeerResult(_select_rule(data, validation_scores).apply(test_scores), seconds)


def _select_rule(data: TrainingData, scores: np.ndarray) -> ThresholdRule:
    """Return the best rule for the validation `scores`: top-down or not, per level or per node.

    Peers ignore the hierarchy, so no single variant is fair to all of them.
    """
    taxonomy, y_train, y_true = data.taxonomy, data.train.y_true, data.validation.y_true
    node_scales = compute_node_scales(taxonomy, scores, y_true, y_train.sum(axis=0))
    searches = [
        ThresholdSearch(ThresholdRule(taxonomy, (), min_depth, top_down, scales), y_true, scores)
        for min_depth, top_down in ((compute_min_depth(taxonomy, y_train), True), (0, False))
        for scales in (None, node_scales)
    ]
    trials = [select_best_trial(search.optimize(TRIAL_COUNT, seed=0)) for search in searches]
    best_trial = select_best_trial(trials)
    return searches[trials.index(best_trial)].to_rule(best_trial)
