"""Label counts and probabilities on noisy corpora, where macro-F1 rewards overprediction."""

import numpy as np
import pytest

from hdlflow import SvmClassifier, Taxonomy
from hdlflow.estimators.tuning import MAX_LABEL_RATIO

LEAF_COUNT = 60
TAXONOMY = Taxonomy(
    [(f"top{index}", "", "") for index in range(3)]
    + [(f"leaf{index}", f"top{index % 3}", "") for index in range(LEAF_COUNT)]
)
TRAIN_COUNT = 500


def generate_corpus(label_counts, document_count=1500):
    """Each label shows its word in only some of its documents."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(3, LEAF_COUNT + 3)
    texts, labels = [], []
    for _ in range(document_count):
        count = rng.choice(label_counts)
        leaves = rng.choice(LEAF_COUNT, count, replace=False, p=frequencies / frequencies.sum())
        words = [f"topic{leaf}" for leaf in leaves if rng.random() < 0.4]
        texts.append(" ".join(words + [f"noise{word}" for word in rng.integers(200, size=12)]))
        labels.append([f"leaf{leaf}" for leaf in leaves])
    return texts, labels


def predict_held_out(label_counts, structure):
    texts, labels = generate_corpus(label_counts)
    estimator = SvmClassifier(taxonomy=TAXONOMY, structure=structure, c=1, trials=10)
    classifier = estimator.fit(texts[:TRAIN_COUNT], labels[:TRAIN_COUNT]).classifier_
    return classifier.predict(texts[TRAIN_COUNT:], withhold=False), labels[TRAIN_COUNT:]


@pytest.mark.parametrize("structure", ["cascade", "hierarchical", "flat"])
def test_label_count_follows_training_data(structure):
    predictions, labels = predict_held_out([1, 1, 2, 5], structure)
    label_counts = predictions["labels"].map(len)
    assert label_counts.mean() <= MAX_LABEL_RATIO * np.mean([len(row) for row in labels])
    assert label_counts.max() <= 5


@pytest.mark.parametrize("structure", ["cascade", "hierarchical", "flat"])
def test_single_label_data_gets_one_calibrated_label(structure):
    predictions, labels = predict_held_out([1], structure)
    assert set(predictions["labels"].map(len)) == {1}
    accuracy = np.mean(
        [row == true for row, true in zip(predictions["labels"], labels, strict=True)]
    )
    assert predictions["scores"].str[0].mean() == pytest.approx(accuracy, abs=0.1)
