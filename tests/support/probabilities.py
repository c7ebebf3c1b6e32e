"""Synthetic labels whose true probabilities are known."""

import numpy as np
from scipy.special import expit

from hdlflow.taxonomy.hierarchy import Taxonomy

NODE_COUNT = 40
DOCUMENT_COUNT = 4000
FLAT_TAXONOMY = Taxonomy([(f"n{node:02}", "", "") for node in range(NODE_COUNT)])


def generate_probabilities(seed):
    """Return true probabilities and labels. Later nodes are more frequent and more separable."""
    rng = np.random.default_rng(seed)
    means, deviations = np.linspace(-6, -1, NODE_COUNT), np.linspace(1.2, 3, NODE_COUNT)
    probabilities = expit(means + deviations * rng.normal(size=(DOCUMENT_COUNT, NODE_COUNT)))
    return probabilities.astype(np.float32), rng.random(probabilities.shape) < probabilities
