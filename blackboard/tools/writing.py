"""What the writing tools do: commit at once, or check and collect."""

import asyncio
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from blackboard.core.agents import AgentBoard
from blackboard.core.commands import Claim, Command, KeyCommand, Take
from blackboard.core.errors import ArgumentError
from blackboard.core.results import Conflict, Refusal, Rejected, TakenValue, sole
from blackboard.tools.budget import fit
from blackboard.tools.catalog import Change, KeyChange
from blackboard.tools.reading import Answer

MOST_CALL_IDS_REMEMBERED = 1_024


class Writer:
    """Shared by a toolset and those narrowed from it."""

    def __init__(self, board: AgentBoard, staged: bool) -> None:
        self.commands: list[Command] = []
        self._board = board
        self._staged = staged
        self._staged_answers: dict[str, Answer] = {}
        self._staging = asyncio.Lock()
        self._uses: dict[str, tuple[bytes, int]] = {}

    async def change(self, call: Change, call_id: str | None, room: int) -> Answer:
        key = self._idempotency_key(call, call_id) if call_id else None
        command = call.command()
        if not self._staged:
            return _landed(command, await self._board.commit([command], idempotency_key=key), room)
        async with self._staging:
            if key in self._staged_answers:
                return self._staged_answers[key]
            answer = await self._stage(command, room)
            if key is not None and answer[0]["status"] == "staged":
                self._staged_answers[key] = answer
            return answer

    async def _stage(self, command: Command, room: int) -> Answer:
        shown: dict[str, Any] = {"status": "staged", "note": "it lands when your turn ends"}
        if isinstance(command, Take):
            place = command.region, command.key
            if any(isinstance(c, KeyCommand) and (c.region, c.key) == place for c in self.commands):
                raise ArgumentError("you have changed this key in this turn; take it in the next")
            # The version ties the take, when it lands, to the value that the model is shown now.
            entry = await self._board.keys(command.region).entry(command.key)
            command = replace(command, expected_version=entry.version if entry else 0)
            shown = fit({**shown, "value": entry and entry.value}, "value", 0, room)
        if (refusal := await self._board.check([*self.commands, command])) is not None:
            return _refused(refusal)
        self.commands.append(command)
        return shown, command

    def _idempotency_key(self, call: Change, call_id: str) -> str:
        """Some providers number their calls from zero in every reply, so the id is not enough."""
        fingerprint = sha256(msgspec.json.encode([call.name, call], order="sorted")).digest()
        previous, use = self._uses.pop(call_id, (fingerprint, 0))
        use += previous != fingerprint
        self._uses[call_id] = fingerprint, use
        if len(self._uses) > MOST_CALL_IDS_REMEMBERED:
            del self._uses[next(iter(self._uses))]
        note = self._board.note
        # Lock, unlock, lock under one id are three changes. A retried turn keeps its start.
        scope = [call_id, note and note.from_sequence, use if isinstance(call, KeyChange) else 0]
        return "tool-" + sha256(fingerprint + ascii(scope).encode()).hexdigest()[:32]


def _landed(command: Command, results: Any, room: int) -> Answer:
    result = sole(results)
    if isinstance(result, Conflict | Rejected):
        return _refused(result)
    if isinstance(result, TakenValue):
        shown = {"status": "taken", "sequence": result.sequence, "value": result.value}
        return fit(shown, "value", 0, room), result
    if isinstance(command, Claim):
        return {"status": "claimed", "token": result.sequence}, result
    return {"status": "written", **msgspec.structs.asdict(result)}, result


def _refused(refusal: Refusal) -> Answer:
    if isinstance(refusal, Conflict):
        reason = "the value has changed since that version; read it again, and then decide"
        version = refusal.current_version
        return {"status": "conflict", "current_version": version, "reason": reason}, refusal
    return {"status": "rejected", "cause": refusal.cause, "reason": refusal.reason}, refusal
