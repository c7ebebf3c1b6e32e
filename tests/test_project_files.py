"""The files that repeat the dependencies and the options agree with their source."""

import tomllib
from pathlib import Path

import pytest
import yaml

import hdlflow
from hdlflow.cli import COMMANDS
from hdlflow.validation import get_options

PROJECT = Path(__file__).parents[1]
ENTRY_POINTS = yaml.safe_load((PROJECT / "MLproject").read_text())["entry_points"]


def test_conda_yaml_matches_pyproject():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    python, _, pip = yaml.safe_load((PROJECT / "conda.yaml").read_text())["dependencies"]
    assert pip["pip"] == project["dependencies"]
    assert python.removeprefix("python=") == project["requires-python"].removeprefix(">=")


def test_mlproject_declares_entry_points():
    names = {function.__name__ for function in COMMANDS}
    assert ENTRY_POINTS.keys() == names - {"predict", "review", "compare", "promote"}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_declares_main_options_with_defaults(name):
    options = get_options(getattr(hdlflow, name))
    expected = {key: o.default_text for key, o in options.items() if not o.option.advanced}
    command, parameters = ENTRY_POINTS[name]["command"], ENTRY_POINTS[name]["parameters"]
    assert {key: value["default"] for key, value in parameters.items()} == expected | {"cwd": "."}
    assert all(f"--{key} {{{key}}}" in command for key in parameters)
    assert command.startswith(f"python -m entrypoints.{name} ")
