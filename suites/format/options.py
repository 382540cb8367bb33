"""Reading a node as the type that a setting or a constructor's argument has."""

import contextlib
import inspect
import math
import re
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from psgd_bench.common.names import match, unknown
from psgd_bench.common.references import names_in
from psgd_bench.common.secrets import concealed
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.variables import expanded

Model = TypeVar("Model", bound=BaseModel)
REQUIRED = inspect.Parameter.empty
_SCALARS = (bool, int, float, str, type(None))
# In these keys, `${NAME}` is text like any other.
_ONLY_SHOWN = ("name", "label", "reference", "note")
_ADAPTERS: dict[str, TypeAdapter] = {}


def _alternatives(kind: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _alternatives(argument)]
    return [kind]


def _scalar(node: Node, members: list[Any]) -> Any:
    value = node.plain(quotes_count=str in members or Any in members)
    words = [word for member in members if typing.get_origin(member) is Literal for word in typing.get_args(member)]
    if word := match(str(node.value).strip(), (word for word in words if isinstance(word, str))):
        return word
    if value is None and (type(None) in members or Any in members):
        return None
    is_of_other_kind = type(value) in members or (type(value) is int and float in members)
    if words and not names_in(value) and not is_of_other_kind:
        raise node.error(unknown("value", node.text(), map(str, words)))
    if str in members and node.is_quoted:
        return value
    if str in members and not {int, float, bool} & set(members):
        return node.text()
    if re.fullmatch(r"[-+]?[0-9]+,[0-9]+", str(node.value).strip()) and not (node.is_quoted and Any in members):
        raise node.error(f"{node.value!r}: write numbers with a decimal point and no commas")
    if isinstance(value, bool) and not {bool, Any} & set(members):
        if str in members:
            return node.text()
        raise node.error(f"expected a number, got {node.value!r}")
    if isinstance(value, float) and math.isnan(value):
        raise node.error("nan is not a setting")
    return value


def _written(node: Node, kind: Any) -> Any:
    """The node's value, with each scalar read as its place in `kind` asks."""
    members = _alternatives(kind)
    if isinstance(node.value, str):
        return _scalar(node, members)
    shapes = (list, tuple) if isinstance(node.value, list) else (dict,)
    fitting = [member for member in members if member is Any or (typing.get_origin(member) or member) in shapes]
    if not fitting and isinstance(node.value, list):
        raise node.error("takes one value; to try several, put the list under `sweep` or `tune`")
    inner = [each for member in fitting for each in typing.get_args(member) if each is not ...]
    if str not in [member for each in inner for member in _alternatives(each)]:
        return node.plain(quotes_count=bool(fitting) and not inner)
    if isinstance(node.value, dict):
        return {key: _written(item, inner[-1]) for key, item in node.value.items()}
    return [_written(item, inner[min(index, len(inner) - 1)]) for index, item in enumerate(node.value)]


def read(node: Node, kind: Any) -> Any:
    """An option's value as `kind`, in the plain types of JSON. References stay in it, but their values are checked."""
    value = _written(node, kind)
    try:
        whole = expanded(value)
    except SuiteError as error:
        raise node.error(str(error)) from None
    if whole == value:
        return _validated(node, value, kind)
    with contextlib.suppress(SuiteError):  # Its message would show the value.
        if _validated(node, whole, kind) == whole:
            return value
    raise node.error(f"{value} is text, and not any that this option takes. A number can't come from a variable")


def _validated(node: Node, value: Any, kind: Any) -> Any:
    if repr(kind) not in _ADAPTERS:
        _ADAPTERS[repr(kind)] = TypeAdapter(kind)
    try:
        return as_json(_ADAPTERS[repr(kind)].validate_python(value))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":  # A check of our own, whose message is complete.
            raise node.error(str(first["ctx"]["error"])) from None
        cause = first["msg"].replace("Input should be", "expected").split(", unable")[0]
        raise node.error(f"{cause}, got {str(value)[:80]!r}") from None


def read_model(model: type[Model], entries: dict[str, Node]) -> Model:
    """Take the model's fields out of `entries`, and leave the rest there."""
    values = {}
    for key in list(entries):
        if name := match(key, model.model_fields):
            node = entries.pop(key)
            if name in values:
                raise node.error(f"{name!r} is given twice")
            kind = model.model_fields[name].rebuild_annotation()
            if name not in _ONLY_SHOWN and names_in(node.plain()):
                raise node.error("only the options of a problem's or an optimizer's class can hold a variable")
            value = _written(node, kind)
            is_verbatim = node.is_quoted and value == node.value
            values[name] = _validated(node, node.text() if is_verbatim else value, kind)
    return model(**values)


def read_block(model: type[Model], node: Node | None) -> Model:
    return read_model(model, node.mapping(model.model_fields) if node else {})


def as_json(value: Any) -> Any:
    return [as_json(item) for item in value] if isinstance(value, tuple | list) else value


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else type(value) in _SCALARS


@dataclass(frozen=True)
class Option:
    """An argument of a constructor. A default of `...` exists, but is not for the harness to pass."""

    kind: Any
    default: Any
    # The default in the signature that declares it, which may be that of a base class.
    declared: Any = None

    @property
    def has_plain_default(self) -> bool:
        return _is_plain(self.default)


def _writable(kind: Any) -> Any:
    """The part of an annotation that a suite file can express, or None."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        kept = [member for member in map(_writable, arguments) if member is not None]
        return typing.Union[tuple(kept)] if set(kept) - {type(None)} else None  # noqa: UP007
    if origin in (tuple, list):
        inner = [argument if argument is ... else _writable(argument) for argument in arguments]
        return None if None in inner else origin[tuple(inner)]
    return kind if kind in (*_SCALARS, dict[str, str]) or origin in (Literal, Annotated) else None


def _kind(annotation: Any, default: Any) -> Any:
    kind = _writable(annotation)
    if kind is None:
        # An unannotated default of 0 or 1 may well stand for a real number.
        guesses: dict[type, Any] = {bool: bool, int: int | float, float: float, str: str, tuple: list, list: list}
        return guesses.get(type(default), Any)
    return kind | None if default is None else kind


def option_like(default: Any) -> Option:
    return Option(_kind(None, default), default, default)


def constructor_options(cls: Any, skip: int = 0) -> dict[str, Option]:
    """The keyword options of `cls`, after `skip` positional ones, with those that `**kwargs` hands to a base."""
    options: dict[str, Option] = {}
    functions = (
        [vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)] if inspect.isclass(cls) else [cls]
    )
    for function in functions:
        if function is object.__init__ or function.__qualname__ == "Optimizer.__init__":
            break
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except Exception:  # Annotations that name things imported only for type checkers.
            hints = {}
        parameters = list(inspect.signature(function).parameters.values())[skip + inspect.isclass(cls) :]
        for p in parameters:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in options:
                # A subclass may set a base's option itself, so that one's default is not ours to pass.
                default = p.default if function is functions[0] else ...
                # Nor is one with a secret, which would be stored, or with what looks like a variable.
                if _is_plain(default) and "${" in str(concealed(as_json(default), {}, p.name)):
                    default = ...
                options[p.name] = Option(_kind(hints.get(p.name), p.default), default, p.default)
        if not any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values()):
            break
    return options
