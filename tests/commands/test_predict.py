"""The `predict` command, and the prediction options of a loaded model."""

import datetime
import gzip
import json

import mlflow
import pandas as pd
import pytest

import hdlflow
from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import SAMPLE_PATH, resolve_source
from tests.support import toy

pytestmark = pytest.mark.xdist_group("predict")
ENGLISH = "The central bank raises its interest rate when inflation expectations drift upward."
GERMAN = "Die Löhne junger Arbeitnehmer sinken noch jahrelang nach einer schweren Wirtschaftskrise."
RECIPE = (
    "Preheat the oven. Mash three ripe bananas in a bowl, stir in melted butter, sugar, one beaten "
    "egg and vanilla. Mix in the flour and baking soda, pour into a greased loaf pan and bake."
)
SIMILAR_DOCUMENT_COUNT = 3
MIN_MICRO_F1 = 0.9


@pytest.fixture(scope="module")
def classifier(jel_model_directory):
    return hdlflow.load(jel_model_directory)


def test_predict_keeps_every_row_and_column(jel_model_directory, tmp_path):
    lines = [
        "Notes;Title;Labels;ID",
        f"=1+1;{ENGLISH};E52;007",
        "no text;;;NA",
        ";;;",
        f"foreign;{GERMAN};;9",
        f"again;{ENGLISH};;007",
    ]
    data = tmp_path / "new.csv"
    data.write_text("\n".join(lines))
    table = hdlflow.predict(model=jel_model_directory, data=data)
    hdlflow.predict(model=jel_model_directory, data=data, out=tmp_path / "out.csv")
    input_columns = ["Notes", "Title", "given_Labels"]
    assert list(table) == ["id", *input_columns, "labels", "names", "scores", "flag"]
    assert table["flag"].tolist() == ["", "empty", "empty", "foreign", ""]
    assert table["labels"].map(bool).tolist() == [True, False, False, False, True]
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert written["id"].tolist() == ["007", "NA", "3", "9", "007"]
    assert written["Notes"].tolist() == ["'=1+1", "no text", "", "foreign", "again"]


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_predict_preserves_column_types(jel_model_directory, tmp_path, suffix):
    date = datetime.datetime(2020, 1, 2, 3)
    documents = pd.DataFrame({"title": [1984], "pages": [12], "on": [date]})
    data, out = tmp_path / "new.xlsx", tmp_path / f"out.{suffix}"
    documents.to_excel(data, index=False)
    hdlflow.predict(model=jel_model_directory, data=data, out=out)
    written = pd.read_excel(out, engine="openpyxl") if suffix == "xlsx" else pd.read_parquet(out)
    assert written[list(documents)].to_numpy().tolist() == documents.to_numpy().tolist()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "json", "jsonl", "parquet"])
def test_predict_output_is_independent_of_batch_size(
    jel_model_directory, tmp_path, suffix, monkeypatch
):
    records = [{"n": 1}, {"n": 2}, {"title": ENGLISH, "n": 2.5}, {"abstract": GERMAN, "mixed": 3}]
    records += [{"title": "Wages", "mixed": "x", "tags": ["a"]}, {"tags": []}]
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    data = tmp_path / "new.jsonl.gz"
    data.write_bytes(gzip.compress("".join(lines).encode("cp1252")))

    def predict_to_file(name):
        out = tmp_path / f"{name}.{suffix}"
        hdlflow.predict(model=jel_model_directory, data=data, out=out)
        return read_documents(resolve_source(out), keep_all=True).table.to_dict("list")

    unbatched = predict_to_file("unbatched")
    monkeypatch.setattr("hdlflow.corpus.reading.BATCH_SIZE", 2)
    assert predict_to_file("batched") == unbatched
    assert unbatched["id"] == list("123456")
    assert unbatched["abstract"][3] == GERMAN


def test_predict_validates_all_rows_before_printing(classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hdlflow.corpus.reading.BATCH_SIZE", 2)
    data = tmp_path / "new.jsonl"
    data.write_text('{"title": "Wages"}\n' * 5 + '{"title": {}}')
    with pytest.raises(hdlflow.InputError, match="row 6: `title` must be text"):
        hdlflow.predict(model=classifier, data=data, out="-")
    assert not capsys.readouterr().out


def test_predict_ignores_translated_paragraph(classifier):
    documents = pd.DataFrame({"abstract": [ENGLISH, f"{GERMAN} Inflation\n\n{ENGLISH}"]})
    english_scores, bilingual_scores = classifier.predict(documents)["scores"]
    assert english_scores == bilingual_scores


@pytest.mark.parametrize("options", [{"withhold": True}, {"precision": "50%"}])
def test_predict_withholds_labels_of_flagged_texts(classifier, options):
    documents = pd.DataFrame({"text": [ENGLISH, GERMAN, RECIPE]})
    assert classifier.predict(documents)["flag"].tolist() == ["", "foreign", "unfamiliar"]
    labels = classifier.predict(documents, **options)["labels"]
    assert labels.map(bool).tolist() == [True, False, False]


def test_predict_label_bounds_keep_top_labels(classifier):
    min_labels, max_labels = 2, 3
    documents = pd.read_json(SAMPLE_PATH, lines=True)
    unbounded = classifier.predict(documents)["labels"]
    bounded = classifier.predict(documents, min_labels=min_labels, max_labels=max_labels)["labels"]
    assert {min_labels - 1, max_labels + 1} <= set(unbounded.map(len))
    for original, labels in zip(unbounded, bounded, strict=True):
        assert min_labels <= len(labels) <= max_labels
        keeps_top_label = any(label.startswith(original[0]) for label in labels)
        assert labels == original[:max_labels] or keeps_top_label


def test_predict_writes_evidence_and_similar_documents(jel_model_directory, tmp_path):
    sample = pd.read_json(SAMPLE_PATH, lines=True)
    data, out = tmp_path / "one.json", tmp_path / "out.csv"
    sample[:1].to_json(data, orient="records")
    options = {"evidence": True, "top_k": 2, "corpus": "sample"}
    (row,) = hdlflow.predict(model=jel_model_directory, data=data, **options).itertuples()
    hdlflow.predict(model=jel_model_directory, data=data, out=out, **options)
    assert row.paths[row.labels.index("G21")].startswith("Financial Economics > Financial In")
    for label, entries in zip(row.labels, row.similar, strict=True):
        similar = sample[sample["id"].isin(entry.partition(":")[0] for entry in entries)]
        assert len(similar) == SIMILAR_DOCUMENT_COUNT
        assert all(label in labels for labels in similar["labels"])
        assert row.id not in similar["id"].tolist()
    phrases_cell = pd.read_csv(out)["phrases"][0]
    assert [phrases.split("; ") for phrases in phrases_cell.split(" | ")] == row.phrases


def test_predict_adds_source_file_for_directory(jel_model_directory, tmp_path):
    for name in ("b.rdf", "a.rdf"):
        (tmp_path / name).write_text(f"Template-Type: ReDIF-Paper 1.0\nTitle: {ENGLISH}\n")
    table = hdlflow.predict(model=jel_model_directory, data=tmp_path)
    assert table["source_file"].tolist() == ["a.rdf", "b.rdf"]


def test_predict_never_overwrites_input(jel_model_directory, tmp_path):
    path, link = tmp_path / "new.csv", tmp_path / ".link.csv"
    path.write_text("title\nWages\n")
    link.symlink_to(path)
    for data, out in ((path, link), (tmp_path, path)):
        with pytest.raises(hdlflow.InputError, match="would overwrite the input"):
            hdlflow.predict(model=jel_model_directory, data=data, out=out)


def test_lshtc_file_is_trained_evaluated_and_served(jel_model_directory, tmp_path):
    data = tmp_path / "train.txt"
    toy.write_lshtc(toy.generate_documents(), data)
    options = {"data": data, "taxonomy": tmp_path / "tree.txt", "trials": 3, "name": "sparse"}
    result = hdlflow.train_svm(**options)
    assert result.promotion.promoted
    assert result.metrics["test/l2_micro_f1"] > MIN_MICRO_F1
    uri = result.model.uri
    assert hdlflow.evaluate(model=uri, data=data).metrics.items() <= result.metrics.items()
    expected = hdlflow.predict(model=uri, data=data).head()
    served = mlflow.pyfunc.load_model(uri).predict(expected[["sparse_features"]])
    assert served["labels"].tolist() == expected["labels"].tolist()

    with pytest.raises(hdlflow.InputError, match="sparse features and no text"):
        hdlflow.train_hdltex(**options)
    for model, mismatched_data in ((uri, SAMPLE_PATH), (jel_model_directory, data)):
        with pytest.raises(hdlflow.InputError, match="but the model reads"):
            hdlflow.predict(model=model, data=mismatched_data)
