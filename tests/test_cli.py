import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import hdlflow
from hdlflow.cli import main


def test_help_imports_no_numerical_library():
    script = "import sys, hdlflow.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pandas", "mlflow", "tensorflow"} & set(loaded)


@pytest.mark.parametrize(
    "fragment", ["--structure [flat|hierarchical|cascade]", "--trials INTEGER", "--c FLOAT"]
)
def test_help_shows_types_and_choices(fragment):
    assert fragment in CliRunner().invoke(main, ["train-svm", "--help"]).output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train-svm --data nowhere.csv", "no file or directory"),
        ("train-svm --taxonomy nowhere.csv", "nowhere.csv"),
        ("train-svm --trials 0", "`trials` must be an integer from 1 to 10,000, got '0'"),
        ("train-svm --c 1e9", "from 0.0001 to 10,000"),
        ("train-svm --structure flat --levels 2", "only when `structure` is cascade"),
        ("train-svm --name a/b", "`name` must consist of"),
        ("train-hdltex --architecture lstm", "cnn, rnn, dnn"),
        ("train-hdltex --architecture cnn,cnn,cnn,rnn", "names 4 levels"),
        ("predict --model models:/papers --data sample", "models:/papers@champion"),
        ("train-svm --data https://127.0.0.1/a.csv", "a local path or an s3:// URI"),
        ("compare models:/papers/1", "2 to 20 runs or models"),
        ("train-svm --data s3:/bucket/a.csv", "a local path or an s3:// URI"),
        ("promote models:/papers/champion", "models:/papers@champion"),
        ("compare model:/papers/1 models://papers/2", "or models:/papers/1"),
        ("promote papers", "models:/NAME/3"),
        ("promote models:/papers/2 --rollback", "only the model name"),
        ("predict --model nowhere --data sample", "no directory nowhere"),
        ("predict --model nowhere --data sample --out x.doc", "suffix must be one of"),
        ("predict --model m --data sample --precision 1", "a number from 0.1 to 0.99"),
        ("predict --model m --data sample --precision 0.8 --top-k 2", "combined with `top_k`"),
        ("predict --model m --data sample --min-labels 3 --max-labels 2", "(3) exceeds"),
        ("predict --model m --data sample --threshold 0.5 --top-k 2", "`threshold` cannot be"),
        ("train-svm --data a.csv --data b.csv", "--data takes one value, and was passed 2 times"),
        ("review --model m --export", "require `data`"),
    ],
)
def test_invalid_input_prints_one_line_without_traceback(command, message):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]


def test_predict_prints_json_lines(toy_corpus):
    model = hdlflow.train_svm(**toy_corpus.options, trials=1, name="printed", promote=False).model
    arguments = ["predict", f"--model={model.uri}", f"--data={toy_corpus.data}"]
    lines = CliRunner().invoke(main, arguments).stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines[:2]] == ["d0", "d1"]


@pytest.mark.parametrize(
    "uri", ["s3://key:secret1/secret1@bucket/a.csv", "s3://bucket/a.csv?X-Amz-Signature=secret1"]
)
def test_credentials_in_option_are_rejected_and_not_printed(uri):
    result = CliRunner().invoke(main, ["train-svm", "--data", uri], catch_exceptions=False)
    assert "contains a password or a signature" in result.stderr
    assert "secret1" not in result.output


@pytest.mark.parametrize(
    ("arguments", "is_labeled"),
    [([], False), (["--withhold"], False), (["--withhold", "no"], True)],
)
def test_withhold_is_default_and_takes_optional_value(
    arguments, is_labeled, jel_model_directory, tmp_path
):
    data = tmp_path / "a.csv"
    data.write_text(
        "title\nDie Steuerreform senkt die Einkommensteuer der Familien mit Kindern deutlich\n"
    )
    command = ["predict", *arguments, f"--model={jel_model_directory}", f"--data={data}"]
    prediction = json.loads(CliRunner().invoke(main, command).stdout)
    assert prediction["flag"] == "foreign"
    assert bool(prediction["labels"]) == is_labeled
