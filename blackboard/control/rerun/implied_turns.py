"""Turns for an agent that logged none, as it pulled or was notified, and that now has `run`."""

from collections import defaultdict, deque
from collections.abc import Container
from itertools import chain

from blackboard.control.rerun.recording import (
    Group,
    RecordedTurn,
    RecordedWork,
    Recording,
    commands_in,
    is_timers,
)
from blackboard.core.vocabulary import events
from blackboard.core.vocabulary.notifications import Notification, Turn, work_id_of


def imply_turns(recording: Recording, names: Container[str]) -> None:
    """An acknowledgement ends a turn, whose writes are those made since its range was whole."""
    unacknowledged: defaultdict[str, list[Group]] = defaultdict(list)
    cursors: dict[str, int] = {}
    for group in chain.from_iterable(recording.commits):
        last = group[-1]
        name = last.agent if isinstance(last, events.Acknowledged) else _writer_of(group)
        if name is None or name not in names or name in recording.turn_takers:
            continue
        unacknowledged[name].append(group)
        if isinstance(last, events.Acknowledged):
            groups = [each for each in unacknowledged.pop(name) if each[0].sequence > last.cursor]
            # One that starts "now" is registered together with an acknowledgement.
            if not any(isinstance(event, events.AgentRegistered) for event in group):
                _imply(recording, name, cursors.get(name, 0) + 1, last.cursor, groups)
                cursors[name] = last.cursor
    for name, cursor in cursors.items():
        if groups := unacknowledged[name]:
            _imply(recording, name, cursor + 1, groups[0][0].sequence - 1, groups)
    recording.pullers.update(cursors)
    recording.turn_takers.update(cursors)


def _writer_of(group: Group) -> str | None:
    commands = commands_in(group)
    if not commands or is_timers(group) or isinstance(commands[0], events.KeyClaimExpired):
        return None
    return commands[0].writer


def _imply(recording: Recording, name: str, first: int, last: int, groups: list[Group]) -> None:
    """The turn is named by the sequence of its first event."""
    sequence, at = groups[0][0].sequence, groups[0][0].at
    note = Notification(0, recording.board_id, name, first, last, frozenset())
    work = RecordedWork(work_id_of(0, Turn(None, note)))
    start = events.TurnStarted(sequence, at, name, first, last, at)
    recording.turns[sequence] = RecordedTurn(work, deque(groups), implied_start=start)
    recording.implied.update((group[0].sequence, sequence) for group in groups)
