"""Taking users' text out of stored events, and leaving every other byte as it is."""

from collections.abc import Container
from typing import Any

import msgspec
from msgspec import Raw

ERASED = "[erased]"
ERASURE = "erasure"
"""The name of the feature."""

_BLANKS: dict[str, dict[str, Any]] = {
    "Contributed": {"content": None},
    "TimerSet": {"content": None},
    "PremiseSet": {"value": None},
    "KeyPut": {"value": None},
    "KeyPushed": {"value": None},
    "StepRecorded": {"value": None, "error": "its result has been erased"},
    "WriteRefused": {"reason": ERASED},
    "TurnFailed": {"error": ERASED},
    "RunClosed": {},
    "LabelsSet": {"labels": {}, "is_stale": True},
    "Erased": {"reason": ERASED},
}
"""Part of the format: whoever finishes an erasure must arrive at the bytes that it attests."""

ERASABLE = frozenset(_BLANKS)

split_events = msgspec.json.Decoder(list[Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def mentions_erasure(events: bytes) -> bool:
    """A quick look for Erased and `erased_by`, which may say yes for mere content."""
    return b"rased" in events


def blanked(events: bytes, first_sequence: int, sequences: Container[int], by: int) -> bytes:
    """A commit's events, with those at these sequences erased by the event at `by`."""
    numbered = enumerate(split_events(events), first_sequence)
    return msgspec.json.encode(
        [_blank(raw, by) if at in sequences else raw for at, raw in numbered]
    )


def parted(event: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A decoded event's fields: those that erasing it removes, and those that last."""
    kind = event["type"]
    names = ("reason", "failed") if kind == "RunClosed" else _BLANKS.get(kind, {})
    erasable = {name: event[name] for name in names if name in event}
    lasting = {name: value for name, value in event.items() if name not in erasable}
    if failed := erasable.get("failed"):
        erasable["failed"], lasting["failed"] = [*failed.values()], [*failed]
    return {} if event.get("erased_by") else erasable, lasting


def _blank(event: Raw, by: int) -> dict[str, Any]:
    fields: dict[str, Any] = _decode_fields(event)
    kind = msgspec.json.decode(fields["type"])
    if kind == "RunClosed":
        if "reason" in fields:
            fields["reason"] = ERASED
        if "failed" in fields:
            fields["failed"] = dict.fromkeys(_decode_fields(fields["failed"]), ERASED)
    return fields | _BLANKS.get(kind, {}) | {"erased_by": by}
