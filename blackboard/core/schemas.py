"""A Python type as a region's schema: described for the log, and checked against JSON."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar, cast, get_args, get_type_hints

import msgspec

from blackboard.core.content import is_pydantic_model
from blackboard.core.errors import ArgumentTypeError, ContentError

T = TypeVar("T")


class Schema:
    """A type checked by pydantic if any part of it is pydantic's, and otherwise by msgspec."""

    def __init__(self, python_type: Any) -> None:
        self.json_schema: dict[str, Any]
        self._decode: Callable[[bytes], Any]
        self._mismatch: type[Exception]
        self._matched: object = None
        if inspect.isroutine(python_type) or isinstance(python_type, partial):
            raise ArgumentTypeError("a schema is a type; a function belongs in admission_rule")
        try:
            if isinstance(python_type, dict | str) or is_pydantic_model(python_type):
                raise TypeError("it is a value")
            if _mentions_pydantic(python_type, []):
                self._use_pydantic(python_type)
            else:
                self.json_schema = msgspec.json.schema(python_type)
                self._decode = msgspec.json.Decoder(python_type).decode
                self._mismatch = msgspec.ValidationError
        except Exception as error:
            why = str(error).partition("\n")[0]
            raise ArgumentTypeError(
                f"{python_type!r:.200} cannot be a schema ({why}): give a type, such as a "
                "dataclass, a msgspec Struct, a pydantic model or list[str]"
            ) from error
        # As the log will give it back, so that an unchanged schema compares equal.
        self.json_schema = msgspec.json.decode(msgspec.json.encode(self.json_schema))
        root = lift_root(self.json_schema)
        self.is_list = {each.get("type") for each in root.get("anyOf", [root])} - {"null"} == {
            "array"
        }

    def is_recorded_as(self, json_schema: dict[str, Any] | None) -> bool:
        """Whether this is the schema that the log has, wording aside."""
        if json_schema is not self._matched:
            if _without_wording(json_schema) != _without_wording(self.json_schema):
                return False
            self._matched = json_schema
        return True

    def _use_pydantic(self, python_type: Any) -> None:
        pydantic = importlib.import_module("pydantic")
        adapter = pydantic.TypeAdapter(python_type)
        self.json_schema = adapter.json_schema()
        # Strict, because the board stores what was written and not what pydantic made of it.
        self._decode = partial(adapter.validate_json, strict=True)
        self._mismatch = pydantic.ValidationError

    def decode(self, data: bytes) -> Any:
        try:
            return self._decode(data)
        except self._mismatch as error:
            raise ContentError(_explain(error)) from error

    def fault(self, data: bytes) -> str | None:
        """Why the JSON does not fit, or None if it does."""
        try:
            self._decode(data)
        except self._mismatch as error:
            return _explain(error)
        return None


def lift_root(json_schema: dict[str, Any]) -> dict[str, Any]:
    """The same schema, with a `$ref` at its root replaced by what it refers to."""
    name = str(json_schema.get("$ref", "")).removeprefix("#/$defs/")
    definition = json_schema.get("$defs", {}).get(name)
    if definition is None:
        return json_schema
    return {**definition, **{key: value for key, value in json_schema.items() if key != "$ref"}}


def _mentions_pydantic(part: Any, seen: list[Any]) -> bool:
    """msgspec would accept pydantic's constraints and dataclasses, and not enforce them."""
    if any(part is earlier for earlier in seen):
        return False
    seen.append(part)
    package = str(getattr(part, "__module__", "")).partition(".")[0]
    if package in ("pydantic", "annotated_types") or hasattr(part, "__get_pydantic_core_schema__"):
        return True
    if hasattr(part, "__pydantic_fields__"):
        return True
    inner = [*get_args(part), getattr(part, "__origin__", None), getattr(part, "__value__", None)]
    if isinstance(part, type) and package != "builtins":
        with suppress(NameError):
            inner += get_type_hints(part, include_extras=True).values()
    return any(_mentions_pydantic(each, seen) for each in inner)


def _without_wording(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_wording(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_wording(value)
        for key, value in schema.items()
        if key not in ("title", "description") or not isinstance(value, str)
    }


def _explain(error: Any) -> str:
    if isinstance(error, msgspec.ValidationError):
        return str(error)
    # pydantic's own message quotes the input, and a refusal is logged without the content.
    return "; ".join(
        f"{fault['msg']} - at `{'.'.join(['$', *map(str, fault['loc'])])}`"
        for fault in error.errors()
    )


_cached_schema = lru_cache(maxsize=256)(Schema)


def schema_for(python_type: Any) -> Schema:
    try:
        hash(python_type)
    except TypeError:
        return Schema(python_type)
    return _cached_schema(python_type)


def decode_as(content: object, python_type: type[T]) -> T:
    return cast(T, schema_for(python_type).decode(msgspec.json.encode(content)))
