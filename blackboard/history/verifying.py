"""Checking a log without holding it in memory."""

from contextlib import aclosing

from blackboard.core import events
from blackboard.core.errors import BlackboardError, DamagedLogError, describe
from blackboard.core.events import Event, decode_public_events
from blackboard.core.regions import RegionKind
from blackboard.core.state import BoardState
from blackboard.history.log import LogCursor
from blackboard.history.replay import Progress
from blackboard.stores.base import Store, opened

_KINDS: dict[type[Event], RegionKind] = {events.Contributed: "level", events.PremiseSet: "premise"}


class EventChecker:
    """Folds all but the writes, which is enough to see whether each event can follow the last."""

    def __init__(self) -> None:
        self._state = BoardState()

    def fault(self, event: Event) -> str | None:
        state = self._state
        if event.sequence != state.head + 1:
            return f"event {state.head + 1} should come next, not {event.sequence}"
        if event.at < state.last_at:
            return f"event {event.sequence} is dated before the one it follows"
        if not state.runs and not isinstance(event, events.RunOpened):
            return "the log does not begin with RunOpened"
        try:
            if isinstance(event, events.WriteEvent):
                state.region(event.region, _KINDS[type(event)])
                state.head, state.last_at = event.sequence, event.at
            else:
                state.apply(event)
                state.commit()
            if isinstance(event, events.AgentRegistered):
                for scope in event.subscribes_to, event.reads_from, event.writes_to:
                    for region in scope or ():
                        state.region(region)
        except (LookupError, BlackboardError) as error:
            return f"event {event.sequence} does not follow from those before ({describe(error)})"
        return None


async def verify(store: Store, board_id: str, *, progress: Progress | None = None) -> int:
    """Check the digest chain, the sequence and every event, and return how many there are.

    Raises DamagedLogError, which names the sequences of the first bad commit.
    """
    checker = EventChecker()
    async with opened(store, create=False):
        log = await LogCursor.open(store, board_id)
        async with aclosing(log.pages()) as pages:
            async for commits in pages:
                for commit in commits:
                    for event in log.step(commit, decode_public_events):
                        if fault := checker.fault(event):
                            raise DamagedLogError(
                                board_id, commit.first_sequence, commit.last_sequence, fault
                            )
                if progress is not None:
                    progress(log.sequence, max(log.sequence, log.head))
    return log.sequence
