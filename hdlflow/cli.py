"""The `hdlflow` command, generated from the signatures in `hdlflow.api`.

Process-wide settings, such as log levels and the working directory, are changed only here.
"""

import errno
import logging
import os
from collections.abc import Callable
from typing import Any

import click

from hdlflow import __version__, api
from hdlflow.errors import InputError
from hdlflow.options import STANDARD_OUTPUT
from hdlflow.validation import OptionParameter, get_options, get_summary

COMMANDS: list[Callable[..., Any]] = [
    api.prepare,
    api.train_svm,
    api.train_hdltex,
    api.train_ensemble,
    api.evaluate,
    api.predict,
    api.review,
    api.compare,
    api.promote,
    api.study,
]
_METAVARS = {int: "INTEGER", float: "FLOAT", bool: "[true|false]"}
_DISK_FULL_MESSAGE = (
    "No space left on the disk of the output, the cache or the temporary directory. "
    "Free some space, and run the same command again."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def main() -> None:
    """Hierarchical, multi-label text classification: train, evaluate, predict and review."""


def _configure_logging() -> None:
    from hdlflow.runtime.console import configure_framework_logging

    configure_framework_logging()
    logger = logging.getLogger("hdlflow")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


def _build_parameter(name: str, declared: OptionParameter) -> click.Parameter:
    """Values stay text, so that the function validates them the same way in every interface."""
    parameter, option = declared.parameter, declared.option
    if parameter.kind is not parameter.KEYWORD_ONLY:
        is_variadic = parameter.kind is parameter.VAR_POSITIONAL
        return click.Argument([name], required=True, nargs=-1 if is_variadic else 1)
    # `mlflow run` passes an undeclared option on with its underscores.
    flags = list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))
    if parameter.default is False:
        return click.Option(flags, help=option.description, is_flag=True)
    metavar = option.metavar or _METAVARS.get(declared.value_type, "TEXT")
    if declared.choices:
        metavar = f"[{'|'.join(declared.choices)}]"
    bounds = " From {:,} to {:,}.".format(*option.bounds) if option.bounds else ""
    settings: dict[str, Any] = {"help": option.description + bounds, "metavar": metavar}
    # By itself, click would keep only the last value of a repeated option.
    settings |= {"multiple": True, "callback": _get_single_value}
    if parameter.default is True:
        settings |= {"is_flag": False, "flag_value": "true"}
    if declared.is_required:
        return click.Option(flags, required=True, **settings)
    return click.Option(flags, default=[declared.default_text], show_default=True, **settings)


def _get_single_value(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str:
    if len(set(values)) > 1:
        raise click.ClickException(
            f"{parameter.opts[0]} takes one value, and was passed {len(values)} times."
        )
    return values[0]


def _build_command(function: Callable[..., Any]) -> click.Command:
    def run_command(cwd: str, models: tuple[str, ...] = (), **values: Any) -> None:
        _configure_logging()
        if function is api.predict and values["out"].lower() == "auto":
            values["out"] = STANDARD_OUTPUT
        try:
            os.chdir(cwd)
            result = function(*models, **values)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            # The system's message for a full disk names no disk, or every file of a failed copy.
            is_disk_full = os.strerror(errno.ENOSPC) in str(error)
            raise click.ClickException(
                _DISK_FULL_MESSAGE if is_disk_full else str(error)
            ) from error
        if result is not None:
            click.echo(f"\n{result}")

    parameters = [_build_parameter(*item) for item in get_options(function).items()]
    # `mlflow run` starts in the project directory and passes the caller's as --cwd.
    parameters.append(click.Option(["--cwd"], default=".", hidden=True))
    name = function.__name__.replace("_", "-")
    return click.Command(name, callback=run_command, params=parameters, help=get_summary(function))


for _function in COMMANDS:
    main.add_command(_build_command(_function))
