"""Fine-tuning of the ensemble's encoder."""

import numpy as np
import pytest

from hdlflow.errors import InputError
from hdlflow.features.pretrained import fetch_encoder
from hdlflow.models.base import LabeledTexts
from hdlflow.models.ensemble.trainer import EnsembleTrainer
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, CheckpointStore
from tests.support import toy

DOCUMENTS = toy.generate_documents()
# Some training documents are labeled only with their top-level node.
IS_PARTIAL = (
    (DOCUMENTS["split"] == "train")
    & (DOCUMENTS.index % 4 == 0)
    & (DOCUMENTS["labels"].str[0] == "owl")
)
LABELS = DOCUMENTS["labels"].mask(IS_PARTIAL, DOCUMENTS["labels"].map(lambda _: ["animal"]))
EXAMPLES = LabeledTexts(DOCUMENTS["text"].tolist(), toy.TAXONOMY.encode(LABELS))
TRAIN = EXAMPLES[np.arange(200)]
HELD_OUT = EXAMPLES[np.arange(200, 300)]
MAX_TOKENS = 256
MAX_WINDOWS = 4
EPOCHS = 12
STEPS_PER_EPOCH = 5
PROBE_STEPS = 100


def fine_tune(source, checkpoints):
    encoder = fetch_encoder(source, MAX_TOKENS, MAX_WINDOWS).with_cache(True)
    trainer = EnsembleTrainer(toy.TAXONOMY, encoder, seed=0, checkpoints=checkpoints)
    return trainer.with_fine_tuned_encoder(source, TRAIN, EPOCHS)


def compute_label_correlation(encoder):
    """Correlate the embedding similarity of held-out document pairs with their label similarity."""
    embeddings = encoder.embed(HELD_OUT.texts)
    embedding_similarities = np.corrcoef(embeddings - embeddings.mean(axis=0))
    return np.corrcoef(embedding_similarities.ravel(), np.corrcoef(HELD_OUT.y_true).ravel())[0, 1]


def test_fine_tuning_rejects_small_training_set(toy_corpus):
    with pytest.raises(InputError, match=r"needs 1,000 training documents.*got 200"):
        fine_tune(toy_corpus.encoder, NO_CHECKPOINTS)


def test_fine_tuning_improves_encoder_resumes_and_excludes_first_fold(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch", reason="needs the export extra")
    from transformers import BertConfig, BertModel

    from hdlflow.models.ensemble import fine_tuning

    monkeypatch.setattr(fine_tuning, "_PROBE_STEPS", PROBE_STEPS)
    monkeypatch.setattr("hdlflow.models.ensemble.trainer.MIN_FINE_TUNING_DOCUMENTS", len(TRAIN))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    toy.write_tokenizer(tmp_path)
    BertModel(BertConfig(vocab_size=100, num_hidden_layers=2, **sizes)).save_pretrained(tmp_path)
    source = str(tmp_path)
    uninterrupted = fine_tune(source, NO_CHECKPOINTS)
    baseline = compute_label_correlation(fetch_encoder(source, MAX_TOKENS))
    assert compute_label_correlation(uninterrupted.encoder) > baseline + 0.03

    interrupted_step = 28
    compute_loss, batch_texts = fine_tuning.FineTuner._compute_loss, []

    def compute_loss_with_fault(self, logits, rows):
        batch_texts.append({self.examples.texts[row] for row in rows})
        if len(batch_texts) == PROBE_STEPS + interrupted_step:
            raise KeyboardInterrupt
        return compute_loss(self, logits, rows)

    monkeypatch.setattr(fine_tuning.FineTuner, "_compute_loss", compute_loss_with_fault)
    checkpoints = CheckpointStore(tmp_path / "checkpoints")
    with pytest.raises(KeyboardInterrupt):
        fine_tune(source, checkpoints)
    assert fine_tune(source, checkpoints).encoder.digest == uninterrupted.encoder.digest
    remaining_steps = (EPOCHS - interrupted_step // STEPS_PER_EPOCH) * STEPS_PER_EPOCH
    assert len(batch_texts) == 2 * PROBE_STEPS + interrupted_step + remaining_steps
    (fold,) = uninterrupted.split_folds(TRAIN)
    assert set(TRAIN[fold].texts).isdisjoint(set().union(*batch_texts))
