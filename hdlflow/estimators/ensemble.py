"""The estimator for the stacked ensemble."""

import logging
from dataclasses import dataclass, replace

from hdlflow import options as opt
from hdlflow.estimators.base import TaxonomyClassifier
from hdlflow.estimators.tuning import FitResult, TrainingData
from hdlflow.features.pretrained import fetch_encoder
from hdlflow.models.ensemble.model import EnsembleModel
from hdlflow.runtime.checkpoints import CheckpointStore
from hdlflow.runtime.console import import_keras
from hdlflow.validation import document_options

logger = logging.getLogger(__name__)

WINDOW_TOKENS = 256
MAX_WINDOWS = 4


@document_options
@dataclass(eq=False, repr=False, kw_only=True)
class EnsembleClassifier(TaxonomyClassifier):
    """A stacked ensemble: the most accurate model.

    A small network combines the shared-encoder tree, SVMs, kernel ridge regression, nearest
    neighbors and the similarity to node names, so it also predicts nodes without training data.
    """

    encoder: opt.EncoderName = opt.DEFAULT_ENCODER
    fine_tune: opt.FineTuneEpochs = 0
    refit: opt.Refit = True

    @property
    def method_name(self) -> str:
        return "ensemble"

    @property
    def _prefers_node_thresholds(self) -> bool:
        return True

    def _fit_model(self, data: TrainingData, checkpoints: CheckpointStore) -> list[FitResult]:
        data.require_text()
        encoder = fetch_encoder(self.encoder, WINDOW_TOKENS, MAX_WINDOWS).with_cache(True)
        import_keras()
        from hdlflow.models.ensemble.trainer import EnsembleTrainer, fit_stacker

        trainer = EnsembleTrainer(data.taxonomy, encoder, self.seed, checkpoints)
        if self.fine_tune:
            trainer = trainer.with_fine_tuned_encoder(self.encoder, data.train, self.fine_tune)
        features, targets = trainer.compute_out_of_fold_features(data.train)
        logger.info("Fitting the stacker, and the base models on all training documents")
        stacker = fit_stacker(features, targets, self.seed)
        model = EnsembleModel(trainer.fit_base_models(data.train, "training"), stacker)

        def refit() -> EnsembleModel:
            logger.info("Refitting the base models on the training and validation documents")
            return replace(model, base_models=trainer.fit_base_models(data.refit_examples, "refit"))

        return [FitResult(model, refit=refit if self.refit else None)]
