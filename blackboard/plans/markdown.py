"""Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence

import msgspec

_MARKUP = re.compile(r"[\\`*\[\]<>|&~#!$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= |$)")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def text(value: object) -> str:
    """One line, with nothing in it that a renderer would act on."""
    plain = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return _MARKUP.sub(r"\\\g<0>", _printable(" ".join(plain.split())))


def block(value: object) -> str:
    if not isinstance(value, str):
        value = msgspec.json.format(msgspec.json.encode(value)).decode()
    value = value.replace("\r\n", "\n").rstrip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}text\n{_printable(value)}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def bullets(items: Iterable[object]) -> str:
    return "\n".join(f"- {text(item)}" for item in items)


def _printable(plain: str) -> str:
    """Markdown is also read in terminals, which act on control characters."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", plain)
