import json

import pandas as pd
import pytest

import hdlflow
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.sources import SAMPLE_PATH

BANKS = "Banks lend less to small firms when the central bank raises its interest rate"
WAGES = "Wages of young workers fall for years after they graduate in a recession"
TRADE = "Tariffs on imported steel raise the costs of firms further down the supply chain"
GERMAN = "Die Löhne junger Arbeitnehmer sinken noch jahrelang nach einer schweren Wirtschaftskrise"
SAMPLE_SPLIT_SIZES = {"train": 192, "validation": 48, "test": 60}


@pytest.fixture
def sample():
    return pd.read_json(SAMPLE_PATH, lines=True)


@pytest.fixture
def prepare_rows(tmp_path):
    def prepare_rows(rows, **options):
        columns = ["id", "title", "labels", "split"][: len(rows[0])]
        path = tmp_path / "papers.csv"
        pd.DataFrame(rows, columns=columns).to_csv(path, index=False)
        return hdlflow.prepare(data=path, out=tmp_path / "out", **options).dataset

    return prepare_rows


def append_near_duplicates(documents, count):
    """Append the first `count` documents again, with new titles and a new last fifth."""
    abstracts = documents["abstract"].map(lambda text: f"{text[: len(text) * 4 // 5]} We conclude.")
    ids = documents["id"]
    revisions = documents.assign(id=ids + "-v2", title="Revised " + ids, abstract=abstracts)
    return pd.concat([documents, revisions[:count]])


def get_splits_by_original_id(dataset):
    documents = dataset.documents
    return documents.groupby(documents["id"].str.removesuffix("-v2"))["split"].agg(list)


def test_prepare_splits_and_logs_sample(tmp_path, mlflow_client):
    run_id = hdlflow.prepare(out=tmp_path).run_id
    documents = pd.read_parquet(tmp_path / "documents.parquet")
    assert list(documents) == ["id", "title", "abstract", "labels", "split"]
    assert documents["split"].value_counts().to_dict() == SAMPLE_SPLIT_SIZES
    logged_dataset = mlflow_client.get_run(run_id).inputs.dataset_inputs[0].dataset
    assert logged_dataset.digest == Dataset.load(tmp_path).digest
    assert {artifact.path for artifact in mlflow_client.list_artifacts(run_id, "data")} == {
        "data/changes.csv",
        "data/imbalance.csv",
        "data/labels_per_document.csv",
        "data/report.json",
        "data/splits.npz",
    }


def test_prepare_gives_same_digest_for_every_format(tmp_path, sample):
    sample.to_parquet(tmp_path / "s.parquet")
    sample.to_csv(tmp_path / "s.csv", index=False)
    sample.to_excel(tmp_path / "s.xlsx")
    one_row_per_label = sample.explode("labels").rename(columns=str.upper)
    one_row_per_label.to_json(tmp_path / "s.json.gz", orient="records")
    sources = [SAMPLE_PATH, sample, *tmp_path.glob("s.*")]
    digests = {hdlflow.prepare(data=data, out=tmp_path / "out").dataset.digest for data in sources}
    assert len(digests) == 1


def test_prepare_logs_reason_for_each_dropped_row(prepare_rows):
    dataset = prepare_rows(
        [
            ("a", BANKS, "E52"),
            ("b", f"<b>{BANKS.upper()}</b>!", "G21"),
            ("c", "No abstract available", "J31"),
            ("d", GERMAN, "J31"),
            ("e", WAGES, None),
            ("f", TRADE, "X99"),
        ]
    )
    assert dataset.documents[["id", "labels"]].to_numpy().tolist() == [["a", ["E52", "G21"]]]
    assert set(dataset.changes["file"]) == {"papers.csv"}
    assert dataset.changes.drop(columns="file").to_numpy().tolist() == [
        [3, "b", "merged", "duplicate", "a (papers.csv, row 2)"],
        [4, "c", "dropped", "no text", ""],
        [5, "d", "dropped", "other language", "de"],
        [6, "e", "dropped", "unlabelled", ""],
        [7, "f", "repaired", "unknown labels left out", "X99"],
        [7, "f", "dropped", "no known label", "X99"],
    ]


def test_prepare_keeps_held_out_rows_and_removes_their_duplicates_from_train(prepare_rows):
    rows = [
        ("a", BANKS, "E52", "Train"),
        ("b", BANKS, "G21", "TEST"),
        ("c", GERMAN, "J31", "dev"),
        ("d", WAGES, "J31", "train"),
    ]
    actual = prepare_rows(rows).documents[["id", "labels", "split"]].to_numpy().tolist()
    assert actual == [["b", ["G21"], "test"], ["c", ["J31"], "validation"], ["d", ["J31"], "train"]]


def test_prepare_selects_documents_by_language(prepare_rows):
    rows = [("a", GERMAN, "J31"), ("b", f"{GERMAN} im Osten", "J31"), ("c", BANKS, "E52")]
    with pytest.raises(hdlflow.InputError, match="`language=de`"):
        prepare_rows(rows)
    assert prepare_rows(rows, language="de").documents["id"].tolist() == ["a", "b"]
    assert len(prepare_rows(rows, language="any").documents) == len(rows)


def test_prepare_rejects_mostly_unknown_labels(prepare_rows):
    with pytest.raises(hdlflow.InputError, match="not in the taxonomy, such as 'owl'"):
        prepare_rows([("a", BANKS, "owl"), ("b", WAGES, "duck"), ("c", TRADE, "F13")])


def test_prepare_does_not_overwrite_unrelated_file(tmp_path):
    path = tmp_path / "documents.parquet"
    path.write_text("user data")
    with pytest.raises(hdlflow.InputError, match="would overwrite"):
        hdlflow.prepare(out=tmp_path)
    assert path.read_text() == "user data"


def test_dataset_load_rejects_modified_documents_and_newer_format(tmp_path):
    hdlflow.prepare(out=tmp_path)
    pd.read_parquet(tmp_path / "documents.parquet")[1:].to_parquet(tmp_path / "documents.parquet")
    with pytest.raises(hdlflow.InputError, match="not the file that prepare wrote"):
        Dataset.load(tmp_path)
    manifest = json.loads((tmp_path / "report.json").read_bytes())
    (tmp_path / "report.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(hdlflow.InputError, match=r"has format (version )?99"):
        Dataset.load(tmp_path)


def test_prepare_keeps_splits_of_grown_renamed_and_reordered_corpus(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    sample[:200].to_parquet("january.parquet")
    sample.loc[:50, "abstract"] += " A correction."
    sample.loc[100:150, "title"] += ": A Revision"
    sample[::-1].to_parquet("february.parquet")

    def prepare_splits(month, **options):
        monkeypatch.setenv("HDLFLOW_CACHE", str(tmp_path / month))
        dataset = hdlflow.prepare(data=f"{month}.parquet", **options).dataset
        return dict(dataset.documents[["id", "split"]].to_numpy())

    january, february = prepare_splits("january"), prepare_splits("february")
    assert january.items() <= february.items()
    assert list(february.values()).count("test") == SAMPLE_SPLIT_SIZES["test"]
    assert prepare_splits("january") == january
    assert prepare_splits("january", seed=1) != january


def test_prepare_assigns_later_near_duplicate_to_same_split(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    revision_count = 80
    append_near_duplicates(sample, revision_count // 2).to_parquet("first.parquet")
    append_near_duplicates(sample, revision_count)[::-1].to_parquet("later.parquet")
    first = hdlflow.prepare(data="first.parquet").dataset
    later = hdlflow.prepare(data="later.parquet").dataset
    assert later.report["grouped"] == {"version of a paper": revision_count}
    later_splits = get_splits_by_original_id(later).map(set)
    assert later_splits.equals(get_splits_by_original_id(first).map(set))
    assert set(later_splits.map(len)) == {1}


def test_prepare_drops_near_duplicates_of_held_out_rows(tmp_path, sample):
    held_out_splits = ["test", "dev"]
    rows = append_near_duplicates(sample[:20], len(held_out_splits))
    rows.assign(split=held_out_splits + ["train"] * 20).to_parquet(tmp_path / "s.parquet")
    dataset = hdlflow.prepare(data=tmp_path / "s.parquet", out=tmp_path / "out").dataset
    assert dataset.report["dropped"] == {"version of a held-out paper": len(held_out_splits)}
    assert get_splits_by_original_id(dataset)[rows["id"][:2]].tolist() == [["test"], ["validation"]]


def test_prepare_splits_by_oldest_date_of_each_group(tmp_path, sample):
    dated_count, revision_count = 99, 5
    rows = append_near_duplicates(sample[: dated_count + 1], revision_count)
    dates = [f"March {1920 + offset}" for offset in range(dated_count)]
    path = tmp_path / "s.csv"
    rows.assign(Appeared=[*dates, None] + ["2026-01-02"] * revision_count).to_csv(path)
    options = {"data": path, "out": tmp_path / "out", "split_by": "date"}
    with pytest.raises(hdlflow.InputError, match="no valid date to split by"):
        hdlflow.prepare(**options)
    dataset = hdlflow.prepare(**options, columns="date=appeared").dataset
    dated_splits = ["train"] * 61 + ["validation"] * 17 + ["test"] * 21
    assert dataset.documents["split"].tolist() == dated_splits + ["train"] * (1 + revision_count)
    assert dataset.report["split_dates"]["test"] == "1998-03-01"
