"""Content to JSON and back, refusing whatever the trip would change."""

import dataclasses
import sys
from collections.abc import Iterable
from math import isfinite
from typing import Any

import msgspec

from blackboard.core.errors import ContentError, ContentTooLargeError
from blackboard.core.limits import MAX_CONTENT_BYTES, MAX_CONTENT_DEPTH, MEBIBYTE

decode_content = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

_LARGEST_INTEGER = 10**4_000
_ADVICE = {
    "bytes": "decode it, or write it as base64",
    "bytearray": "decode it, or write it as base64",
    "set": "write sorted(it)",
    "frozenset": "write sorted(it)",
    "datetime": "write it.isoformat()",
    "date": "write it.isoformat()",
    "Decimal": "write str(it)",
    "UUID": "write str(it)",
}


def encode_content(content: object, region: str | None = None) -> bytes:
    """The JSON that the log keeps for `content`. `region` is for error messages."""
    try:
        data = _encode_plain(content) or _encode(_Converter().convert(content, typed=False))
        if len(data) > MAX_CONTENT_BYTES:
            raise _too_large()
    except ContentError as error:
        if region is not None:
            error.args = (f"{error} (writing to {region!r})",)
        raise
    return data


def _encode_plain(content: object) -> bytes | None:
    try:
        if type(content) is dict:
            _spend(content, MAX_CONTENT_DEPTH - 1, MAX_CONTENT_BYTES)
        else:
            _spend((content,), MAX_CONTENT_DEPTH, MAX_CONTENT_BYTES)
        return _encode(content)
    except ContentError:
        raise
    except (_NotPlainError, TypeError, UnicodeEncodeError):
        return None


class _NotPlainError(Exception):
    """The quick check met something that needs converting, or reporting with its path."""


def _spend(container: Any, depth_left: int, bytes_left: int) -> int:
    """Check that a dict, list or tuple holds exact JSON types, charging at most its size.

    The budget bounds the work on a huge value, and on a small one that shares its parts.
    """
    bytes_left -= len(container)
    if bytes_left < 0:
        raise _too_large()
    if type(container) is dict:
        # Joining raises TypeError for a key that is no string.
        bytes_left -= len("".join(container))
        container = container.values()
    for value in container:
        kind = type(value)
        if kind is str:
            bytes_left -= len(value)
        elif kind is int:
            if value.bit_length() > 64:
                raise _NotPlainError
        elif kind is float:
            if not isfinite(value):
                raise _NotPlainError
        elif (kind is list or kind is dict or kind is tuple) and depth_left:
            bytes_left = _spend(value, depth_left - 1, bytes_left)
        elif value is not None and kind is not bool:
            raise _NotPlainError
    if bytes_left < 0:
        raise _too_large()
    return bytes_left


def _too_large() -> ContentError:
    return ContentTooLargeError(
        f"content is larger than the limit of {MAX_CONTENT_BYTES // MEBIBYTE} MiB as JSON; "
        "split it, or store it elsewhere and write a reference"
    )


def is_pydantic_model(value: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(value, pydantic.BaseModel)


class _Converter:
    """The careful path: rebuilds a value from exact JSON types and knows where it is.

    Inside a struct, dataclass or model (`typed`), the type says how to read a field back, so
    its JSON form of a set, a datetime or an integer key is no silent change.
    """

    def __init__(self) -> None:
        self._path: list[str | int] = []
        self._bytes_left = MAX_CONTENT_BYTES
        self._parts_left = MAX_CONTENT_BYTES

    def convert(self, value: Any, typed: bool) -> Any:
        self._charge(1)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int):
            if not -_LARGEST_INTEGER < value < _LARGEST_INTEGER:
                raise self._fault("is an integer of more than 4,000 digits; write it as a string")
            self._charge(value.bit_length() // 4)
            return int.__int__(value)
        if isinstance(value, float):
            if not isfinite(value):
                raise self._fault(f"is {float(value)}, which JSON cannot hold; write None instead")
            return float.__float__(value)
        if isinstance(value, dict | list | tuple):
            if len(self._path) >= MAX_CONTENT_DEPTH:
                raise self._too_deep()
            if isinstance(value, dict):
                return self._object(value, typed)
            return [self._member(index, item, typed) for index, item in enumerate(value)]
        return self.convert(self._json_form(value), typed=True)

    def _object(self, value: dict[Any, Any], typed: bool) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, item in value.items():
            if isinstance(key, str):
                name = self._text(key)
            elif typed and type(key) is int:
                name = str(key)
            else:
                raise self._fault(f"has a key of type {type(key).__name__}; JSON keys are strings")
            if name in converted:
                raise self._collision(name)
            converted[name] = self._member(name, item, typed)
        return converted

    def _member(self, step: str | int, value: object, typed: bool) -> Any:
        self._path.append(step)
        converted = self.convert(value, typed)
        self._path.pop()
        return converted

    def _text(self, text: str) -> str:
        self._charge(len(text))
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self._fault("holds a lone surrogate, which UTF-8 cannot encode") from None
        return str.__str__(text)

    def _json_form(self, value: Any) -> Any:
        name = type(value).__name__
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if not (is_dataclass or isinstance(value, msgspec.Struct) or is_pydantic_model(value)):
            advice = _ADVICE.get(name, "use JSON types, a dataclass, a Struct or a pydantic model")
            raise self._fault(f"is of type {name}, which JSON does not have; {advice}")
        try:
            self._survey(value)
            return msgspec.to_builtins(value, enc_hook=self._dump_model)
        except ContentError:
            raise
        except RecursionError:
            raise self._too_deep() from None
        except (TypeError, ValueError) as error:
            raise self._fault(f"is a {name} with no JSON form: {error}") from error

    def _dump_model(self, model: Any) -> Any:
        if not is_pydantic_model(model):
            raise TypeError(f"it holds a {type(model).__name__}")
        return model.model_dump(mode="json", by_alias=True, round_trip=True)

    def _survey(self, value: Any) -> None:
        """Look a typed value over first, as its library would expand it without bound.

        pydantic would also turn a NaN into None, and merge the keys 1 and "1".
        """
        parts: Iterable[tuple[Any, Any]]
        if is_pydantic_model(value):
            value = value.model_dump(by_alias=True, round_trip=True)
        if isinstance(value, dict):
            parts = value.items()
            for key in value:
                if type(key) is int and str(key) in value:
                    raise self._collision(str(key))
        elif isinstance(value, list | tuple | set | frozenset):
            parts = enumerate(value)
        elif isinstance(value, msgspec.Struct):
            parts = msgspec.structs.asdict(value).items()
        elif dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            parts = [(name, getattr(value, name, None)) for name in names]
        else:
            if isinstance(value, float) and not isfinite(value):
                self.convert(value, typed=True)
            return
        if len(self._path) >= MAX_CONTENT_DEPTH:
            raise self._too_deep()
        for step, part in parts:
            self._parts_left -= 2
            if self._parts_left < 0:
                raise _too_large()
            if type(part) not in (str, int):
                self._path.append(step)
                self._survey(part)
                self._path.pop()

    def _collision(self, name: str) -> ContentError:
        return self._fault(f"has two keys that both become {name!r}")

    def _charge(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise _too_large()

    def _too_deep(self) -> ContentError:
        del self._path[4:]
        return self._fault(
            f"is nested deeper than the limit of {MAX_CONTENT_DEPTH} levels, or contains itself"
        )

    def _fault(self, problem: str) -> ContentError:
        place = "".join(f"[{step!r:.80}]" for step in self._path)
        return ContentError(f"content{place} {problem}")
