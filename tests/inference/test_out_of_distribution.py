"""Storage of the term statistics that flag unfamiliar text."""

import numpy as np

from hdlflow.inference.out_of_distribution import OutOfDistributionDetector
from hdlflow.models.base import LabeledTexts

PREFIX_LENGTH_COUNT = 8


def reload_detector(detector, path):
    np.savez(path, allow_pickle=False, **detector.to_arrays())
    with np.load(path) as arrays:
        return OutOfDistributionDetector.from_arrays(arrays)


def test_detector_stores_no_word_as_text(tmp_path):
    texts, path = ["measles type 1", "mumps type 2"] * 2, tmp_path / "trust.npz"
    examples = LabeledTexts(texts, np.eye(2, dtype=bool)[[0, 1, 0, 1]])
    detector = OutOfDistributionDetector.fit([(examples, texts)])

    known, unknown = reload_detector(detector, path).compute_z_scores(["type 1", "type 3"])

    assert known < unknown
    for encoding in ("utf-8", "utf-32-le"):
        assert "measles".encode(encoding) not in path.read_bytes()


def test_detector_flags_few_held_out_texts():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{rank}" for rank in rng.zipf(1.3, 40)) for _ in range(4000)]
    examples = LabeledTexts(texts[:2000], np.eye(2, dtype=bool)[np.arange(2000) % 2])
    # One held-out text in 50 has more rare words, which gives the z-scores a heavy tail.
    rare_words = [" ".join(f"rare{index}" for index in range(row % 20)) for row in range(40)]
    held_out = texts[2040:] + [f"{texts[2000 + row]} {rare_words[row]}" for row in range(40)]
    detector = OutOfDistributionDetector.fit([(examples, held_out)])

    assert (detector.compute_z_scores(held_out) > 3).mean() <= 0.0025
    assert detector.compute_z_scores([" ".join(f"other{index}" for index in range(30))]) > 3


def test_detector_of_format_1_keeps_tokenizer_after_saving(tmp_path):
    arrays = {
        "words": np.array("net type"),
        "idf": np.array([2, 4], np.float32),
        "information": np.ones(2, np.float32),
        "usual": np.tile([0.0, 1.0], (PREFIX_LENGTH_COUNT, 1)),
    }
    detector = reload_detector(OutOfDistributionDetector.from_arrays(arrays), tmp_path / "a.npz")
    assert detector.compute_z_scores(["type 1 .NET C++", "unknown"]).tolist() == [3, 5]
