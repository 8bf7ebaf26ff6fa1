"""What each node's state should be, given its parents and gates."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from blackboard.core.state.reader import BoardReader
from blackboard.plans.graph import Graph
from blackboard.plans.layout import NodeState, NodeStatus, decision_at, is_decision_erased
from blackboard.plans.spec import ROOT, Edge, Plan
from blackboard.plans.visibility import Visible


class Progress:
    """The nodes' statuses at one moment, read against the graph."""

    def __init__(self, graph: Graph, reader: BoardReader, statuses: Mapping[str, NodeStatus]):
        self._graph = graph
        self._reader = reader
        self.statuses = dict(statuses)

    def is_reached(self, edge: Edge) -> bool:
        """Nothing else leaves a node that may yet be sent back, so nothing rests on its work."""
        if edge.parent == ROOT:
            return True
        reviews = () if edge.sends_back else self._graph.reviews[edge.parent]
        return self.statuses[edge.parent].state == "done" and all(map(self._is_approved, reviews))

    def is_passed(self, edge: Edge) -> bool:
        gates = [edge, *self._graph.reviews[edge.parent]]
        return self.is_reached(edge) and all(map(self._is_approved, gates))

    def awaits_person(self, edge: Edge) -> bool:
        is_approval = edge.guard is not None and edge.guard.approval
        return is_approval and self.is_reached(edge) and not self._is_approved(edge)

    def seen_by(self, node: str) -> set[str]:
        """The nodes whose writes have come down to this one."""
        return self._graph.ancestors(node, self.is_passed)

    def payload(self, plan: Plan, edge: Edge) -> dict[str, Any]:
        visible = Visible(plan, self._reader, {edge.parent, *self.seen_by(edge.parent)})
        return {path: visible.read(path) for path in edge.payload}

    def sent_back(self, node: str) -> list[str]:
        """The refusals for which a finished node has to withdraw its work."""
        reviews = self._graph.reviews[node]
        if not reviews or self.statuses[node].state != "done":
            return []
        refusals = [why for edge in reviews if (why := self._refusal(edge))]
        # A gate that was added to the plan later may find others already built on that work.
        is_built_on = refusals and any(
            status.state in ("running", "done") and node in self._graph.ancestors(other)
            for other, status in self.statuses.items()
        )
        return [] if is_built_on else refusals

    def can_start(self, node: str) -> bool:
        return self.statuses[node].state == "pending" and self.is_open(node)

    def is_open(self, node: str) -> bool:
        return all(map(self.is_passed, self._graph.into[node]))

    def is_complete(self) -> bool:
        return all(status.state == "done" for status in self.statuses.values()) and self.is_open(
            ROOT
        )

    def undecided_gates(self) -> list[Edge]:
        """The gates that are reached, and whose opening could still help."""
        return [
            edge
            for edge in self._graph.edges
            if edge.guard is not None
            and self.is_reached(edge)
            and decision_at(self._reader, edge.name) is None
            and (
                edge.sends_back
                or edge.child == ROOT
                or self.statuses[edge.child].state in ("pending", "waiting")
            )
        ]

    def settle(self) -> dict[str, NodeStatus]:
        """Bring the nodes that have not started up to date, and return those that changed."""
        changed = {}
        for node in self._graph.order():
            status = self.statuses[node]
            if status.state in ("pending", "waiting", "blocked"):
                state, reason = self._standing(node)
                if (state, reason) != (status.state, status.reason):
                    changed[node] = self.statuses[node] = replace(
                        status, state=state, reason=reason
                    )
        return changed

    def _standing(self, node: str) -> tuple[NodeState, str]:
        gates = []
        for edge in self._graph.into[node]:
            parent = self.statuses.get(edge.parent)
            if parent is not None and parent.state in ("failed", "blocked"):
                return "blocked", f"its parent {edge.parent} is {parent.state}"
            if (parent is not None and parent.state != "done") or self.sent_back(edge.parent):
                continue
            own = [edge] if edge.guard and self.is_reached(edge) else []
            for gate in [*self._graph.reviews[edge.parent], *own]:
                if why := self._refusal(gate):
                    return "blocked", why
                if not self._is_approved(gate) and gate.name not in gates:
                    gates.append(gate.name)
        return ("waiting", f"at the gate {', '.join(gates)}") if gates else ("pending", "")

    def _is_approved(self, edge: Edge) -> bool:
        if edge.guard is None:
            return True
        decision = decision_at(self._reader, edge.name)
        if decision is not None:
            return decision.approved
        # Only an approval can have let the work behind it begin.
        child = self.statuses.get(edge.child)
        has_begun = child is not None and child.state in ("running", "done", "failed")
        return has_begun and is_decision_erased(self._reader, edge.name)

    def _refusal(self, edge: Edge) -> str | None:
        decision = decision_at(self._reader, edge.name)
        if decision is None or decision.approved:
            return None
        why = f": {decision.reason}" if decision.reason else ""
        return f"{decision.by} refused the gate {edge.name}{why}"
