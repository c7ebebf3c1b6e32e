"""Which existing files each command replaces."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import hdlflow
from hdlflow.annotation.store import DecisionStore
from hdlflow.corpus.sources import SAMPLE_PATH
from hdlflow.io.table_writers import write_table
from hdlflow.reporting.study_tables import render_markdown

pytestmark = pytest.mark.xdist_group("review")
USER_TABLE = pd.DataFrame({"id": ["a"], "title": ["Wages"], "labels": ["J31"]})
INPUT_MESSAGE = "would overwrite the input"


@pytest.fixture
def options(jel_model_directory, tmp_path, monkeypatch):
    """The options `model` and `data`. The working directory also has corpus.csv."""
    monkeypatch.chdir(tmp_path)
    documents = pd.read_json(SAMPLE_PATH, lines=True)
    write_table(documents[:5], Path("data.csv"))
    write_table(documents[5:10], Path("corpus.csv"))
    DecisionStore(Path("data.csv.review.sqlite"))
    return {"model": shutil.copytree(jel_model_directory, "model"), "data": "data.csv"}


@pytest.fixture(params=["predict", "audit"])
def write_output(request, options):
    def write_output(path, **extra):
        if request.param == "predict":
            return hdlflow.predict(**options, out=path, **extra)
        return hdlflow.review(**options, audit=path, **extra)

    return write_output


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("name", ["data.csv", "corpus.csv", "model/classifier.json"])
def test_overwrite_never_replaces_input(write_output, name, link):
    link(Path("link.csv"), name)
    for path in (name, "link.csv"):
        with pytest.raises(hdlflow.InputError, match=INPUT_MESSAGE):
            write_output(path, corpus="corpus.csv", overwrite=True)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx"])
def test_only_earlier_output_is_replaced_without_overwrite(write_output, suffix):
    path = Path(f"out{suffix}")
    write_table(USER_TABLE, path)
    with pytest.raises(hdlflow.InputError, match="is not an earlier output"):
        write_output(path)
    write_output(path, overwrite=True)
    write_output(path)


def test_output_with_added_column_is_not_replaced(write_output):
    write_output("out.csv")
    pd.read_csv("out.csv").assign(notes="checked").to_csv("out.csv", index=False)
    with pytest.raises(hdlflow.InputError, match="is not an earlier output"):
        write_output("out.csv")


def test_read_only_output_requires_overwrite(write_output):
    write_output("out.csv")
    Path("out.csv").chmod(0o444)
    with pytest.raises(hdlflow.InputError, match="is read-only"):
        write_output("out.csv")
    write_output("out.csv", overwrite=True)
    assert Path("out.csv").stat().st_mode & 0o777 == 0o444


def test_audit_never_replaces_decisions(options):
    DecisionStore(Path("decisions.csv"))
    with pytest.raises(hdlflow.InputError, match=INPUT_MESSAGE):
        hdlflow.review(**options, decisions="decisions.csv", audit="decisions.csv", overwrite=True)


def test_export_replaces_file_only_with_overwrite(options):
    def export(**extra):
        return hdlflow.review(**options, export=True, **extra).exported.path.name

    Path("out.csv").write_text("user data")
    assert export(out="out.csv") == "out-2.csv"
    assert export(out="out.csv", overwrite=True) == "out.csv"
    assert len(pd.read_csv("out.csv")) == len(pd.read_csv("data.csv"))
    with pytest.raises(hdlflow.InputError, match=INPUT_MESSAGE):
        export(out="data.csv", overwrite=True)


def test_study_checks_output_before_loading_data(tmp_path, monkeypatch):
    def interrupt(*_):
        raise InterruptedError

    monkeypatch.setattr("hdlflow.commands.study.load_dataset", interrupt)
    path = tmp_path / "README.md"
    path.write_text("# Notes")
    with pytest.raises(hdlflow.InputError, match="is not an earlier output"):
        hdlflow.study(out=path)
    with pytest.raises(hdlflow.InputError, match=INPUT_MESSAGE):
        hdlflow.study(out=path, taxonomy=path, overwrite=True)
    with pytest.raises(InterruptedError):
        hdlflow.study(out=path, overwrite=True)
    path.write_text(render_markdown({"Table 4: training time in processor seconds": USER_TABLE}))
    with pytest.raises(InterruptedError):
        hdlflow.study(out=path)


def test_prepare_replaces_neither_input_nor_read_only_file(tmp_path):
    hdlflow.prepare(out=tmp_path)
    for inputs in ({"data": tmp_path}, {"taxonomy": tmp_path / "taxonomy.csv"}):
        with pytest.raises(hdlflow.InputError, match=INPUT_MESSAGE):
            hdlflow.prepare(**inputs, out=tmp_path)
    (tmp_path / "documents.parquet").chmod(0o444)
    with pytest.raises(hdlflow.InputError, match="is read-only"):
        hdlflow.prepare(out=tmp_path)
