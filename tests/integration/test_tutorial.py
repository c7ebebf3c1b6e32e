"""The commands and Python blocks of docs/tutorial.md run in order and give what it describes."""

import json
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

import hdlflow
from benchmarks.measure import build_environment, run_server
from tests.test_docs import CODE_BLOCK_PATTERN

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "tutorial.md"
DOCUMENTED_PORT = 5001
DOCUMENTED_URL = f"http://127.0.0.1:{DOCUMENTED_PORT}"


def run_shell_blocks(blocks, directory):
    """Run each block, with the model server on a free port, and return the last block's output."""
    environment = build_environment(no_proxy="127.0.0.1")
    with ExitStack() as stack:
        url = None
        for block in blocks:
            if block.startswith("mlflow models serve"):
                command = shlex.split(block.replace(f"--port {DOCUMENTED_PORT}", ""))
                command.append("--host=127.0.0.1")
                url = stack.enter_context(run_server(command, "/ping", directory, environment))
                continue
            script = block.replace(DOCUMENTED_URL, url) if DOCUMENTED_URL in block else block
            process = subprocess.run(
                ["sh", "-ec", script],
                cwd=directory,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0, process.stderr
    return process.stdout


def test_tutorial_runs_end_to_end(tmp_path, monkeypatch, require_programs):
    require_programs("curl")
    monkeypatch.chdir(tmp_path)
    blocks = CODE_BLOCK_PATTERN.findall(TUTORIAL_PATH.read_text(encoding="utf-8"))
    assert {language for language, _ in blocks} == {"sh", "python"}

    response = run_shell_blocks([code for language, code in blocks if language == "sh"], tmp_path)
    assert [row["labels"] for row in json.loads(response)["predictions"]] == [["login"]]
    top_labels = pd.read_csv("labelled.csv")["labels"].str.partition(" | ")[0]
    assert top_labels.tolist() == ["refund", "crash"]

    namespace = {}
    exec("\n".join(code for language, code in blocks if language == "python"), namespace)
    assert namespace["champion"].uri == "models:/tickets/1"
    saved_model = hdlflow.load("ticket-model")
    assert saved_model.predict("The app crashes", top_k=1)["labels"].tolist() == [["crash"]]
