"""Reading a log as it will be once the erasures that it has logged are carried out."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from blackboard.core.content.blanking import blanked, mentions_erasure
from blackboard.core.errors import DamagedLogError
from blackboard.core.vocabulary.events import Erased, Event
from blackboard.log.cursor import PAGE_EVENTS, FoldedLog, LogCursor, events_in
from blackboard.stores.base import Commit, Page


class BlankingCursor(LogCursor):
    """Only the last commits can be erasures under way: a writer finishes those that it follows."""

    _looked_from = 0
    _erased_by: Mapping[int, int] = {}

    async def next_page(self, most_events: int = PAGE_EVENTS) -> Page:
        page = await super().next_page(most_events)
        if page.commits and page.head != self._looked_from:
            self._erased_by = await self._latest_erasures(page)
            self._looked_from = page.head
        return page

    def advance(self, commit: Commit, decode: Callable[[bytes], list[Event]]) -> list[Event]:
        events = super().advance(commit, decode)
        if not self._erased_by:
            return events
        owed: dict[int, set[int]] = {}
        for event in events:
            by = self._erased_by.get(event.sequence)
            if by and not getattr(event, "erased_by", None):
                owed.setdefault(by, set()).add(event.sequence)
        data = commit.events
        for by, sequences in owed.items():
            data = blanked(data, commit.first_sequence, sequences, by)
        return decode(data) if owed else events

    async def _latest_erasures(self, page: Page) -> dict[int, int]:
        """Each sequence that they erase, and by which event. At the head, this reads nothing."""
        erased_by: dict[int, int] = {}
        at_hand, end = [*page.commits], max(page.head, page.commits[-1].last_sequence)
        # Damage at the end must not hide what precedes it.
        with suppress(DamagedLogError):
            while at_hand:
                if at_hand[-1].last_sequence < end:
                    at_hand += (await self._read(end, 1, 1)).commits[:1]
                commit = at_hand.pop()
                events = events_in(commit) if mentions_erasure(commit.events) else []
                if not (events and isinstance(last := events[-1], Erased)):
                    break
                for sequence in last.sequences:
                    erased_by.setdefault(sequence, last.sequence)
                end = min(end, commit.first_sequence) - 1
        return erased_by


class BlankingFold(BlankingCursor, FoldedLog):
    """A fold that may stop short of the erasure."""
