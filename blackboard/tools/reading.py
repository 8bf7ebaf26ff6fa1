"""What the reading tools answer: an object for the model, and the value for the application."""

from bisect import bisect_right
from functools import partial
from typing import Any

import msgspec

from blackboard.core.agents import AgentBoard
from blackboard.core.errors import UnsetPremiseError
from blackboard.core.results import KeyState
from blackboard.tools import catalog
from blackboard.tools.budget import count_fitting, fit, read_page, size_of

Answer = tuple[dict[str, Any], Any]


async def read(board: AgentBoard, call: catalog.Tool, room: int) -> Answer:
    match call:
        case catalog.ReadLevel():
            fetch = partial(board.read_level, call.level)
            return await read_page(fetch, "contributions", call.from_sequence, call.offset, room)
        case catalog.ReadBoard():
            return await read_page(
                board.read_board, "changes", call.from_sequence, call.offset, room
            )
        case catalog.ReadPremise():
            return await _premise(board, call, room)
        case catalog.GetKey():
            return await _key(board, call, room)
        case catalog.ListKeys():
            return await _keys(board, call, room)
        case catalog.Wait():
            return await _notification(board, call)
        case _:
            return await _regions(board, room)


async def _regions(board: AgentBoard, room: int) -> Answer:
    regions, scopes = await board.read_regions(), await board.scopes()
    shown: list[dict[str, Any]] = [
        {
            "name": region.name,
            "kind": region.kind,
            "readable": region.name in scopes.readable,
            "writable": region.name in scopes.writable,
        }
        for region in regions
    ]
    room -= size_of({"regions": [], "not_shown": len(shown)})
    count = count_fitting(shown, room)
    room -= size_of(shown)
    for entry, region in zip(shown, regions, strict=True):
        if region.json_schema and (size := size_of({"schema": region.json_schema})) <= room:
            entry["schema"] = region.json_schema
            room -= size
    hidden = {"not_shown": len(shown) - count} if count < len(shown) else {}
    return {"regions": shown[:count], **hidden}, regions


async def _premise(board: AgentBoard, call: catalog.ReadPremise, room: int) -> Answer:
    try:
        premise = await board.read_premise(call.premise)
    except UnsetPremiseError:
        return {"version": 0, "unset": True}, None
    shown = {"version": premise.version, "writer": premise.writer, "value": premise.value}
    return fit(shown, "value", call.offset, room), premise


async def _key(board: AgentBoard, call: catalog.GetKey, room: int) -> Answer:
    entry = await board.keys(call.region).entry(call.key)
    if entry is None:
        return {"state": "absent", "version": 0}, None
    shown = {"state": entry.state, "version": entry.version, "writer": entry.writer}
    if entry.state is KeyState.TAKEN:
        return shown, entry
    return fit({**shown, "value": entry.value}, "value", call.offset, room), entry


async def _keys(board: AgentBoard, call: catalog.ListKeys, room: int) -> Answer:
    keys = await board.keys(call.region).list(call.prefix)
    keys = keys[bisect_right(keys, call.after) :]
    room -= size_of(
        {"keys": [], "has_more": False, "next_after": max(keys, key=size_of, default="")}
    )
    page = keys[: count_fitting(keys, room)]
    more = len(page) < len(keys)
    return {"keys": page, "has_more": more, **({"next_after": page[-1]} if more else {})}, page


async def _notification(board: AgentBoard, call: catalog.Wait) -> Answer:
    note = await board.next_notification(call.after, call.seconds)
    if note is None:
        return {"notification": None, "why": "nothing came in time, or the run has ended"}, None
    return {"notification": {**msgspec.structs.asdict(note), "regions": sorted(note.regions)}}, note
