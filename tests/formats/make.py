"""Write the fixtures of a new format version: python -m tests.formats.make VERSION

The archives of earlier versions must never be rewritten.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import mlflow
import pandas as pd

import hdlflow
from hdlflow.annotation.documents import ReviewCorpus
from hdlflow.annotation.store import ACCEPTED, REJECTED, DecisionStore
from hdlflow.corpus.sources import resolve_source
from hdlflow.models.hdltex import architectures
from hdlflow.models.shared_encoder import trainer
from tests.support import toy

PREDICTED_ROW_COUNT = 10
TARGET_PRECISION = 0.8
MODELS = {
    "cascade": (hdlflow.train_svm, {"levels": 2}),
    "glove": (hdlflow.train_svm, {"features": "glove-avg", "structure": "flat"}),
    "bert": (hdlflow.train_svm, {"features": "bert-max", "structure": "hierarchical"}),
    "shared": (hdlflow.train_hdltex, {}),
    "networks": (hdlflow.train_hdltex, {"architecture": "cnn,rnn,dnn", "epochs": 40}),
    "ensemble": (hdlflow.train_ensemble, {}),
}


def save_model(result, directory, X):
    """Save a trained classifier, and return its predictions for `X` and its objective value."""
    result.classifier.save(directory)
    precise = result.classifier.predict(X, precision=TARGET_PRECISION)
    return result.classifier.predict(X).to_dict("list") | {
        "objective": result.metrics["objective"],
        "sure": precise["labels"].tolist(),
    }


def write_decisions(output_directory):
    """Finish the review of the first document, with its labels replaced by "unicorn"."""
    source = resolve_source(output_directory / "prepared")
    document = ReviewCorpus.read(source, None, toy.TAXONOMY).documents[0]
    store = DecisionStore(output_directory / "prepared.review.sqlite")
    decisions = {"unicorn": ACCEPTED} | dict.fromkeys(document.source_labels, REJECTED)
    store.record_decisions(document.key, document.id, decisions)
    store.set_finished(document.key, True)


def write_fixtures(output_directory):
    """Write a data set, a split record, a model of each kind, decisions and expected.json."""
    # Small layers keep the archive small.
    architectures.FILTERS = architectures.GRU_UNITS = architectures.DENSE_UNITS = 8
    trainer.HIDDEN_UNITS = 32
    toy.write_encoder(Path("encoder"))
    Path("glove.txt").write_text(toy.generate_glove_text(8))
    pd.DataFrame(toy.ROWS, columns=["id", "parent", "name"]).to_csv("tree.csv", index=False)
    documents = toy.generate_documents(120).drop(columns="split")
    documents.to_parquet("rows.parquet")
    data = {"data": "rows.parquet", "taxonomy": "tree.csv", "language": "any"}

    prepared = hdlflow.prepare(**data, out=output_directory / "prepared")
    client = mlflow.MlflowClient()
    client.download_artifacts(prepared.run_id, "data/splits.npz", str(output_directory))
    expected = {"documents": prepared.dataset.documents.to_dict("list")}

    sample = documents[:PREDICTED_ROW_COUNT]
    for name, (train, options) in MODELS.items():
        sources = {"encoder": "encoder"} | ({} if name == "ensemble" else {"vectors": "glove.txt"})
        result = train(**data, **sources, **options, trials=3, promote=False)
        expected[name] = save_model(result, output_directory / name, sample)

    toy.write_lshtc(documents, Path("train.txt"))
    result = hdlflow.train_svm(data="train.txt", taxonomy="tree.txt", trials=3, promote=False)
    features = toy.to_sparse_features(sample["text"])
    expected["numbered"] = save_model(result, output_directory / "numbered", features)

    write_decisions(output_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    archive = Path(__file__).with_name(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["HDLFLOW_CACHE"] = f"{directory}/cache"
        write_fixtures(Path(directory, "out"))
        shutil.make_archive(str(archive), "zip", "out")
