"""TOML files read into frozen dataclasses, whose fields and types are the schema."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from nnmcu.errors import BadInput

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the nearest of the choices, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), [choice.lower() for choice in choices], n=1)
    for choice in choices:
        if choice.lower() in nearest:
            return f"did you mean {choice}?"
    return f"choose from {', '.join(choices)}"


def read_settings(path: Path, schema: type[T], **given: object) -> T:
    """Build `schema` from a file. `given` holds the fields that do not come from the file.

    A dataclass may refuse its values by raising `BadInput` in `__post_init__`.
    """
    table = read_table(path)
    try:
        return from_table(schema, table, given=given)
    except BadInput as error:
        raise BadInput(f"{path}: {error.message}", error.hint) from None


def read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a TOML file in UTF-8: {error}") from None


def from_table(
    schema: type[T],
    table: dict[str, Any],
    prefix: str = "",
    given: dict[str, object] | None = None,
    none: str | None = None,
) -> T:
    """TOML has no null. Where a field may be None, the text `none` stands for that."""
    given = given or {}
    kinds = {key: kind for key, kind in get_type_hints(schema).items() if key not in given}
    values = {}
    for key, value in table.items():  # in the file's order, so its version is judged first
        if key not in kinds:
            raise BadInput(f"unknown key {prefix + key!r}", suggest(key, kinds))
        values[key] = _convert(value, kinds[key], prefix + key, none)
    for field in dataclasses.fields(schema):  # type: ignore[arg-type]
        has_default = not (field.default is field.default_factory is dataclasses.MISSING)
        if field.name in kinds and field.name not in table and not has_default:
            raise BadInput(f"the key {prefix + field.name!r} is missing")
    return schema(**values, **given)


def _convert(value: Any, kind: Any, key: str, none: str | None = None) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # the first kind says what is wrong if none suits
        if NoneType in arguments and value == none:
            return None
        lists = [each for each in arguments if get_origin(each) is tuple]  # as in `X | tuple[X]`
        if lists and isinstance(value, list):
            return _convert(value, lists[0], key)
        for other in arguments[1:]:
            with suppress(BadInput):
                return _convert(value, other, key, none)
        return _convert(value, arguments[0], key, none)
    if origin is Literal:
        if value not in arguments or type(value) is not type(arguments[0]):
            raise BadInput(f"{key} cannot be {value!r}", suggest(str(value), map(str, arguments)))
        return value
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(item, arguments[0], f"{key}[{n}]") for n, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {name: _convert(item, arguments[1], f"{key}.{name}") for name, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return from_table(kind, value, f"{key}.", none=none)
    if isinstance(value, str) and "\0" in value:
        raise BadInput(f"{key} holds a null character", "in a path, write / and not a backslash")
    if origin is tuple and isinstance(value, dict):
        raise BadInput(f"{key} must be a list, not one table", f"write [[{key}]] for [{key}]")
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    wanted = _KINDS.get(kind, "a list" if origin is tuple else "a table")
    raise BadInput(f"{key} must be {wanted}, not {value!r}")
