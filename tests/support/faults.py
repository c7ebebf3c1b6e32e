"""Run an hdlflow command in a subprocess, and inject a fault before a given call.

    python -m tests.support.faults FAULT MODULE:FUNCTION CALL_NUMBER ARGUMENTS...

FAULT is `kill` (SIGKILL), `full` (no file may grow) or `wait` (block until a line is read from
standard input). CALL_NUMBER starts at 1.
"""

import os
import resource
import signal
import subprocess
import sys
from functools import reduce
from importlib import import_module
from itertools import count
from pathlib import Path

from benchmarks.measure import build_environment

WAITING_MESSAGE = "waiting for a line"
MAX_FILE_BYTES = 64
REPOSITORY_ROOT = Path(__file__).parents[2]


def start_command(fault, target, call_number, command, options, **variables):
    """Start `command` with `fault` scheduled before a call of `target`, and return the process."""
    arguments = [command, *(f"--{name}={value}" for name, value in options.items())]
    return subprocess.Popen(
        [sys.executable, "-m", "tests.support.faults", fault, target, str(call_number), *arguments],
        env=build_environment(PYTHONPATH=str(REPOSITORY_ROOT), **variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until_blocked(process):
    """Wait until `process` reaches its `wait` fault."""
    assert process.stdout.readline().strip() == WAITING_MESSAGE, process.communicate()[1]


def inject_fault(fault):
    """Cause `fault` in this process."""
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    else:
        print(WAITING_MESSAGE, flush=True)
        input()


def schedule_fault(fault, target, call_number):
    """Patch `target`, written `module:function`, to inject `fault` before its given call."""
    module_name, _, qualified_name = target.partition(":")
    *owner_names, function_name = qualified_name.split(".")
    owner = reduce(getattr, owner_names, import_module(module_name))
    original = getattr(owner, function_name)
    call_numbers = count(1)

    def call_with_fault(*args, **kwargs):
        if next(call_numbers) == call_number:
            inject_fault(fault)
        return original(*args, **kwargs)

    setattr(owner, function_name, call_with_fault)


if __name__ == "__main__":
    from hdlflow.cli import main
    from hdlflow.runtime.console import configure_framework_logging

    configure_framework_logging()
    schedule_fault(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    main(sys.argv[4:])
