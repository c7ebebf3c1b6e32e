"""The estimator for trees of neural networks."""

from dataclasses import dataclass
from itertools import product

from hdlflow import options as opt
from hdlflow.errors import InputError
from hdlflow.estimators.base import TaxonomyClassifier
from hdlflow.estimators.tuning import FitResult, PaperScoring, TrainingData, format_level_costs
from hdlflow.features.glove import fetch_word_vectors
from hdlflow.features.pretrained import fetch_encoder
from hdlflow.features.tfidf import TfidfVectorizer
from hdlflow.models.hdltex.model import MAX_TOKENS, NetworkVectorizer
from hdlflow.runtime.checkpoints import CheckpointStore
from hdlflow.runtime.console import import_keras
from hdlflow.validation import document_options

# On abstracts, twice as many tokens take twice the time and score no better.
MAX_ENCODER_TOKENS = 128
MAX_DNN_TERMS = 10_000
# `architecture="all"` varies this many levels. Deeper levels repeat the last network type.
_VARIED_LEVEL_COUNT = 3


@document_options
@dataclass(eq=False, repr=False, kw_only=True)
class HdltexClassifier(TaxonomyClassifier):
    """A tree of neural networks, one per parent node, after the HDLTex++ paper.

    By default all nodes share one frozen transformer encoding and one hidden layer. Other values
    of `architecture` train the paper's separate networks.
    """

    architecture: opt.Architecture = "shared"
    weighted: opt.Weighted = True
    encoder: opt.EncoderName = opt.DEFAULT_ENCODER
    vectors: opt.Vectors = "encoder"
    epochs: opt.Epochs = None

    @property
    def method_name(self) -> str:
        return f"hdltex {self.architecture} {'weighted' if self.weighted else 'plain'}"

    def _fit_model(self, data: TrainingData, checkpoints: CheckpointStore) -> list[FitResult]:
        data.require_text()
        if self.architecture != "shared":
            return self._fit_separate_networks(data, checkpoints)
        encoder = fetch_encoder(self.encoder, MAX_ENCODER_TOKENS).with_cache(True)
        import_keras()
        from hdlflow.models.shared_encoder.trainer import fit_shared_encoder_model

        model = fit_shared_encoder_model(
            data.taxonomy,
            data.train,
            encoder,
            weighted=self.weighted,
            epochs=self.epochs,
            seed=self.seed,
            checkpoints=checkpoints,
        )
        return [FitResult(model)]

    def _fit_separate_networks(
        self, data: TrainingData, checkpoints: CheckpointStore
    ) -> list[FitResult]:
        architectures = self._expand_architecture(data.taxonomy.depth)
        network_types = set().union(*architectures)
        vectorizers: dict[str, NetworkVectorizer] = {}
        if sequence_types := sorted(network_types - {"dnn"}):
            word_vectors = fetch_word_vectors(self.vectors, self.encoder, MAX_TOKENS)
            vectorizers = dict.fromkeys(sequence_types, word_vectors)
        if "dnn" in network_types:
            vectorizers["dnn"], _ = TfidfVectorizer.fit_transform(data.train.texts, MAX_DNN_TERMS)
        import_keras()
        from hdlflow.models.hdltex.trainer import HdltexTrainer

        trainer = HdltexTrainer(
            data.taxonomy,
            data.train,
            data.validation,
            weighted=self.weighted,
            epochs=self.epochs,
            seed=self.seed,
            checkpoints=checkpoints,
        )
        return [
            FitResult(
                fit.model,
                params={"networks": ",".join(fit.model.network_types)},
                metrics=format_level_costs(fit.seconds_by_level, fit.network_counts),
                paper_scoring=PaperScoring(fit.model.predict_local_scores, top_down=True),
            )
            for fit in trainer.fit(architectures, vectorizers)
        ]

    def _expand_architecture(self, depth: int) -> list[tuple[str, ...]]:
        """Return each candidate's network types by level."""
        if self.architecture == "all":
            return list(product(("cnn", "rnn"), repeat=min(depth, _VARIED_LEVEL_COUNT)))
        network_types = tuple(str(self.architecture).split(","))
        if len(set(network_types[depth - 1 :])) > 1:
            raise InputError(
                f"`architecture` names {len(network_types)} levels, and the taxonomy has {depth}."
            )
        return [network_types[:depth]]
