"""The part of a plan's state that has come down to one node or gate."""

from collections.abc import Set
from typing import Any

from blackboard.core.state.reader import BoardReader
from blackboard.core.vocabulary.results import BoardChange, Contribution
from blackboard.plans.layout import MISSION, POLICIES, READ_ONLY_PATHS, STATUS, status_of
from blackboard.plans.spec import Plan


class Visible:
    """The state as it stands now, less what anyone but these nodes wrote."""

    def __init__(self, plan: Plan, reader: BoardReader, writers: Set[str]) -> None:
        self.snapshot = reader.at(reader.sequence)
        self.writers = writers
        self._plan = plan

    def shows(self, path: str, write: Contribution[Any] | BoardChange[Any]) -> bool:
        return path in READ_ONLY_PATHS or write.writer in self.writers

    def read(self, path: str) -> Any:
        """A collection's items, an artifact's latest version or None, or a read-only path."""
        if path in (MISSION, POLICIES):
            return self.snapshot.read_premise(path).value
        if path == STATUS:
            return {node.id: status_of(self.snapshot, node).state for node in self._plan.nodes}
        items = [item.content for item in self.snapshot.read_level(path) if self.shows(path, item)]
        if path in self._plan.success:
            return items[-1] if items else None
        return items
