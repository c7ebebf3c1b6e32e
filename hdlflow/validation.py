"""Validate and document the options that a function or an estimator declares in its signature.

An option is a parameter whose annotation is an alias of `Annotated[type, Option(...)]`. The
command line, the docstrings and the reference are generated from these signatures.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter

from hdlflow.errors import CREDENTIALS_PATTERN, InputError

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


@dataclass(frozen=True)
class Option:
    """The description and the constraints of an option.

    `parse` replaces validation by type: it returns the normalized value or raises ValueError, and
    `expected` describes what it accepts. `none_keyword` is the spelling of None on a command line.
    An `advanced` option is not declared in MLproject, and is logged only when it is changed.
    """

    description: str
    bounds: tuple[float, float] | None = None
    parse: Callable[[Any], Any] | None = None
    expected: str = ""
    metavar: str = ""
    none_keyword: str = "auto"
    advanced: bool = False


@dataclass(frozen=True)
class OptionParameter:
    """An option as one signature declares it. `value_type` excludes None."""

    parameter: inspect.Parameter
    value_type: Any
    option: Option

    @property
    def is_required(self) -> bool:
        return self.parameter.default is inspect.Parameter.empty

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    @property
    def default_text(self) -> str:
        """The default as it is written on a command line."""
        default = self.parameter.default
        return self.option.none_keyword if default is None else format_option_value(default)

    @property
    def expected(self) -> str:
        """The accepted values, as a phrase such as "an integer from 1 to 100"."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        phrase = self.option.expected or _TYPE_DESCRIPTIONS[self.value_type]
        if self.option.bounds:
            phrase += " from {:,} to {:,}".format(*self.option.bounds)
        return phrase

    def validate(self, value: Any) -> Any:
        """Return the normalized value. None selects the default."""
        name, default = self.parameter.name, self.parameter.default
        if value is None and not self.is_required:
            value = default
        if isinstance(value, str | os.PathLike):
            value = os.fspath(value).strip()
        if isinstance(value, str | list | tuple) and CREDENTIALS_PATTERN.search(str(value)):
            raise InputError(
                f"`{name}` contains a password or a signature, which MLflow would record. "
                "Pass credentials in environment variables, such as AWS_ACCESS_KEY_ID."
            )
        is_none_keyword = isinstance(value, str) and value.lower() == self.option.none_keyword
        if default is None and (value is None or is_none_keyword):
            return None
        try:
            return self._convert(value)
        except InputError:
            raise
        except ValueError, TypeError:
            alternative = f"{self.option.none_keyword} or " if default is None else ""
            is_scalar = isinstance(value, str | int | float)
            actual = repr(value) if is_scalar else type(value).__name__
            raise InputError(
                f"`{name}` must be {alternative}{self.expected}, got {actual}."
            ) from None

    def _convert(self, value: Any) -> Any:
        if self.option.parse:
            value = self.option.parse(value)
        else:
            value = self._adapter.validate_python(str(value).lower() if self.choices else value)
        if self.option.bounds and not self.option.bounds[0] <= value <= self.option.bounds[1]:
            raise ValueError(value)
        return value

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        config = ConfigDict(coerce_numbers_to_str=True, str_min_length=1)
        return TypeAdapter(self.value_type, config=config)


@cache
def get_options(owner: Callable[..., Any]) -> dict[str, OptionParameter]:
    """Return the options of a function or a class by name, in the order of its signature."""
    options = {}
    for name, parameter in inspect.signature(owner).parameters.items():
        if isinstance(parameter.annotation, TypeAliasType):
            value_type, *metadata = get_args(parameter.annotation.__value__)
            if isinstance(value_type, UnionType):
                value_type = next(member for member in get_args(value_type) if member != NoneType)
            if metadata and isinstance(metadata[0], Option):
                options[name] = OptionParameter(parameter, value_type, metadata[0])
    return options


def validate_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function to validate its options on each call, and list them in its docstring."""
    signature = inspect.signature(function)
    options = get_options(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if unknown := kwargs.keys() - signature.parameters.keys():
            raise InputError(
                f"{function.__name__} has no option `{min(unknown)}`. "
                f"Its options are: {', '.join(options)}."
            )
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        for name, option in options.items():
            arguments.arguments[name] = option.validate(arguments.arguments[name])
        return function(*arguments.args, **arguments.kwargs)

    return document_options(wrapper)


def document_options[Owner: Callable[..., Any]](owner: Owner) -> Owner:
    """Append a Parameters section to the docstring of a function or a class."""
    lines = [inspect.getdoc(owner) or "", "", "Parameters", "----------"]
    for name, option in get_options(owner).items():
        default = "" if option.is_required else f", default={option.parameter.default!r}"
        lines.append(f"{name} : {option.expected}{default}")
        lines.append(textwrap.indent(textwrap.fill(option.option.description, 92), "    "))
    owner.__doc__ = "\n".join(lines)
    return owner


def get_summary(owner: Callable[..., Any]) -> str:
    """Return the docstring without the section that `document_options` appends."""
    return (inspect.getdoc(owner) or "").partition("\n\nParameters\n")[0]


def get_logged_params(owner: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the option values that a run logs: all but advanced options at their defaults."""
    return {
        name: values[name]
        for name, option in get_options(owner).items()
        if not option.option.advanced or values[name] != option.parameter.default
    }


def format_option_value(value: Any) -> str:
    """Return a value as it is written on a command line, or the type name of an object."""
    if value is None:
        return "auto"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return ",".join(map(format_option_value, value))
    is_scalar = isinstance(value, str | int | float | os.PathLike)
    return str(value) if is_scalar else type(value).__name__
