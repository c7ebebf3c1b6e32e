import inspect
import json
import subprocess
import sys

import pandas as pd
import pytest

import hdlflow
from hdlflow.cli import COMMANDS
from hdlflow.corpus.sources import SAMPLE_PATH
from hdlflow.validation import get_options

# Runs in a subprocess, because the test process has already changed some of this state.
_PROCESS_STATE_SCRIPT = """
import csv, json, logging, os, sys
import hdlflow, mlflow, optuna

def get_state():
    names = ("", "hdlflow", "mlflow", "optuna", "optuna.storages", "matplotlib")
    return {
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("MLFLOW", "HF_"))},
        "log_levels": [logging.getLogger(name).level for name in names],
        "handlers": [len(logging.getLogger(name).handlers) for name in ("", "hdlflow")],
        "csv_limit": csv.field_size_limit(),
        "stderr": [id(sys.stderr), os.fstat(2).st_ino],
        "tracking_uri_is_set": mlflow.is_tracking_uri_set(),
    }

before = get_state()
result = hdlflow.train_svm(data=sys.argv[1], trials=2, promote=False)
hdlflow.predict(model=result.model.uri, data=sys.argv[1])
print(json.dumps([before, get_state()]))
"""


@pytest.mark.parametrize(
    ("function", "name", "text", "value", "expected"),
    [
        (hdlflow.train_svm, "weighted", "No", False, False),
        (hdlflow.train_svm, "c", "1e-2", 0.01, 0.01),
        (hdlflow.train_svm, "trials", "7", 7, 7),
        (hdlflow.train_svm, "levels", "ALL", None, None),
        (hdlflow.train_svm, "objective", "hierarchical F1", "hier_f1", "hier_f1"),
        (hdlflow.train_hdltex, "architecture", "CNN, rnn", ["cnn", "rnn"], "cnn,rnn"),
        (hdlflow.predict, "precision", "80%", 0.8, 0.8),
        (hdlflow.study, "features", "bert-avg tfidf", ["bert-avg", "tfidf"], ("tfidf", "bert-avg")),
    ],
)
def test_option_accepts_text_and_python_value(function, name, text, value, expected):
    option = get_options(function)[name]
    assert option.validate(text) == expected
    assert option.validate(value) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [({"strcture": "flat"}, "no option `strcture`"), ({"data": {"title": []}}, "got dict")],
)
def test_invalid_keyword_raises_input_error(options, message):
    with pytest.raises(hdlflow.InputError, match=message):
        hdlflow.train_svm(**options)


@pytest.mark.parametrize("function", [*COMMANDS, hdlflow.load], ids=lambda f: f.__name__)
def test_every_parameter_is_a_documented_option(function):
    parameters = inspect.signature(function).parameters
    assert get_options(function).keys() == parameters.keys()
    assert all(f"\n{name} : " in function.__doc__ for name in parameters)


@pytest.mark.parametrize(
    ("function", "estimator_name"),
    [
        (hdlflow.train_svm, "SvmClassifier"),
        (hdlflow.train_hdltex, "HdltexClassifier"),
        (hdlflow.train_ensemble, "EnsembleClassifier"),
    ],
)
def test_estimator_defaults_match_training_function(function, estimator_name):
    parameters = inspect.signature(function).parameters
    defaults = getattr(hdlflow, estimator_name)().get_params()
    differing = {name for name, value in defaults.items() if parameters[name].default != value}
    assert differing == {"taxonomy", "language"}


def test_library_calls_leave_process_state_unchanged(tmp_path):

    sample = pd.read_json(SAMPLE_PATH, lines=True)
    sample.assign(labels=sample["labels"].str.join(";")).to_csv(tmp_path / "a.csv", index=False)
    command = [sys.executable, "-c", _PROCESS_STATE_SCRIPT, "a.csv"]
    before, after = json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    assert after == before
