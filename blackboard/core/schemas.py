"""A Python type as a region's schema: described for the log, and checked against JSON."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import msgspec

from blackboard.core.errors import ArgumentTypeError, ContentError

T = TypeVar("T")


class Schema:
    """A type that msgspec or, failing that, pydantic understands."""

    def __init__(self, python_type: Any) -> None:
        self.json_schema: dict[str, Any]
        self._decode: Callable[[bytes], Any]
        self._mismatch: type[Exception]
        try:
            if isinstance(python_type, dict | str):
                raise TypeError("it is a value")
            self.json_schema = msgspec.json.schema(python_type)
            self._decode = msgspec.json.Decoder(python_type).decode
            self._mismatch = msgspec.ValidationError
        except TypeError as error:
            if not self._use_pydantic(python_type):
                raise ArgumentTypeError(
                    f"{python_type!r:.200} cannot be a schema: give a type, such as a dataclass, "
                    "a msgspec Struct, a pydantic model or list[str]"
                ) from error
        # As the log will give it back, so that an unchanged schema compares equal.
        self.json_schema = msgspec.json.decode(msgspec.json.encode(self.json_schema))

    def _use_pydantic(self, python_type: Any) -> bool:
        pydantic = sys.modules.get("pydantic")
        if pydantic is None or isinstance(python_type, dict | str):
            return False
        try:
            adapter = pydantic.TypeAdapter(python_type)
            self.json_schema = adapter.json_schema()
        except (pydantic.PydanticUserError, TypeError):
            return False
        # Strict, because the board stores what was written and not what pydantic made of it.
        self._decode = partial(adapter.validate_json, strict=True)
        self._mismatch = pydantic.ValidationError
        return True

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
