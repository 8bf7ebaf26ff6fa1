"""Starting nodes when they are due, and landing or dropping each attempt whole."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

from msgspec.structs import replace

from blackboard.control.model import Model
from blackboard.core.commands import Command, Delete, Put, SetPremise, Write
from blackboard.core.errors import BlackboardError, RunClosedError, listing, loggable
from blackboard.plans import layout
from blackboard.plans.attempts import Attempt, Draft
from blackboard.plans.crew import Crew
from blackboard.plans.graph import Graph
from blackboard.plans.layout import AUDIT, GATES, ORCHESTRATOR, STATUS, GateDecision, NodeStatus
from blackboard.plans.progress import Progress
from blackboard.plans.spec import Edge, Plan
from blackboard.plans.state import IdIndex, read_path
from blackboard.plans.tenure import SupersededError, Tenure
from blackboard.tasks import Chores, complete

MOST_FAULTS_KEPT = 50
RELEASE_SECONDS = 3.0


class Orchestrator:
    """Only this task commits, so an attempt is judged against the very state it lands on."""

    def __init__(
        self,
        plan: Plan,
        model: Model,
        crew: Crew,
        max_parallel: int,
        lease: timedelta,
        on_status: Callable[[str, NodeStatus], object] | None,
    ) -> None:
        self._plan = plan
        self._graph = Graph(plan)
        self._model = model
        self._reader = model.reader
        self._crew = crew
        self._max_parallel = max_parallel
        self._on_status = on_status
        self._tenure = Tenure(model, lease)
        self._watcher = model.control.as_agent(layout.WATCHER)
        self._ids = IdIndex(plan, model.reader)
        self._chores = Chores("blackboard plan")
        self._running: dict[asyncio.Task[list[str]], tuple[Draft, int]] = {}
        self._reported: dict[str, NodeStatus] = {}

    async def run(self, gate_timeout: float | None) -> None:
        """Return when the plan is complete, stuck, or has waited long enough at its gates."""
        self._chores.start(self._tenure.keep())
        try:
            with suppress(RunClosedError):
                await self._take_over(retry=True)
                while True:
                    try:
                        if not await self._step(gate_timeout):
                            return
                    except SupersededError:
                        await self._abandon_attempts()
                        await self._take_over(retry=False)
        finally:
            await complete(self._leave())
            self._report()

    async def _step(self, gate_timeout: float | None) -> bool:
        seen = self._reader.sequence
        await self._set(self._progress().settle)
        gates = self._progress().undecided_gates()
        if checked := [edge for edge in gates if edge.guard and not edge.guard.approval]:
            await self._judge_gate(checked[0])
            return True
        await self._start_nodes()
        if self._running:
            await self._wait_for_attempts(seen)
            return True
        if any(change.region == GATES for change in self._reader.read_board(seen + 1)):
            return True
        if gates:
            return await self._wait_at_gates(gate_timeout)
        await self._end()
        return False

    async def _take_over(self, retry: bool) -> None:
        """Whatever was running has lost its orchestrator. With `retry`, failures are forgiven."""
        await self._tenure.release()
        await self._tenure.acquire()
        await self._tenure.commit(ORCHESTRATOR, lambda: self._revisions() if retry else [])

        def restarted() -> dict[str, NodeStatus]:
            changes = {}
            for node, status in self._progress().statuses.items():
                budget = self._graph.nodes[node].attempts
                if status.state == "running":
                    changes[node] = replace(status, state="pending")
                elif status == NodeStatus() or (retry and status.state == "failed"):
                    changes[node] = replace(
                        status, state="pending", attempts_left=budget, reason=""
                    )
            return changes

        await self._set(restarted)

    def _revisions(self) -> list[Command]:
        """Record an edited plan, and have the checks that refused a gate asked again."""
        commands: list[Command] = []
        for name, value in layout.premises_of(self._plan).items():
            if (stored := self._reader.read_premise(name)).value != value:
                commands.append(SetPremise(name, value, stored.version))
        for edge in self._graph.edges:
            decision = layout.decision_at(self._reader, edge.name)
            if decision and not decision.approved and decision.by == ORCHESTRATOR:
                commands.append(Delete(GATES, edge.name))
        return commands

    async def _start_nodes(self) -> None:
        starting: dict[str, NodeStatus] = {}

        def due() -> dict[str, NodeStatus]:
            progress = self._progress()
            ready = [node for node in self._graph.nodes if progress.can_start(node)]
            starting.clear()
            for node in ready[: self._max_parallel - len(self._running)]:
                starting[node] = replace(progress.statuses[node], state="running")
            return starting

        await self._set(due)
        crew = self._crew
        for node, status in starting.items():
            draft = Draft(self._plan, self._graph.nodes[node], self._reader, self._ids)
            number = status.attempts + 1
            attempt = Attempt(
                draft, self._model.board_id, number, status.faults, crew.sources, crew.tools
            )
            self._running[self._chores.start(self._attempt(attempt, draft))] = (
                draft,
                self._version(node),
            )

    async def _attempt(self, attempt: Attempt, draft: Draft) -> list[str]:
        """The faults that the application found: its worker's error, or its check's."""
        if raised := await self._crew.work(attempt):
            return raised
        # A check may take the shape of what it is shown for granted.
        if any("breaks the schema" in fault for fault in draft.faults()):
            return []
        return await self._crew.check(attempt.node.check, attempt)

    async def _wait_for_attempts(self, seen: int) -> None:
        news = self._chores.start(self._watcher.next_notification(seen))
        await asyncio.wait([news, *self._running], return_when=asyncio.FIRST_COMPLETED)
        if not news.cancel() and news.result() is None:
            raise RunClosedError
        for task in [task for task in self._running if task.done()]:
            await self._conclude(*self._running.pop(task), task.result())

    async def _conclude(self, draft: Draft, version: int, found: list[str]) -> None:
        node = draft.node.id
        status = self._progress().statuses[node]
        tried = replace(
            status, attempts=status.attempts + 1, attempts_left=status.attempts_left - 1
        )
        writes = list(draft.writes)

        def landing() -> list[Command]:
            if found or draft.faults():
                return []
            done = replace(tried, state="done", faults=[])
            return [*(Write(*write) for write in writes), Put(STATUS, node, done, version)]

        def dropping() -> list[Command]:
            faults = _few([*found, *draft.faults()])
            failed = tried.attempts_left <= 0
            after = replace(tried, state="failed" if failed else "pending", faults=faults)
            if failed:
                after = replace(after, reason="it has no attempts left")
            return [
                Write(AUDIT, {"node": node, "attempt": tried.attempts, "faults": faults}),
                *(Write(AUDIT, {"node": node, **write._asdict()}) for write in writes),
                Put(STATUS, node, after, version),
            ]

        if not await self._tenure.commit(node, landing):
            await self._tenure.commit(ORCHESTRATOR, dropping)
        self._report()

    async def _judge_gate(self, edge: Edge) -> None:
        payload = {path: read_path(self._plan, self._reader, path) for path in edge.payload}
        faults = await self._crew.check(edge.guard.check if edge.guard else None, payload)
        decision = GateDecision(not faults, ORCHESTRATOR, loggable("; ".join(faults)))
        await self._tenure.commit(ORCHESTRATOR, lambda: [Put(GATES, edge.name, decision)])

    async def _wait_at_gates(self, timeout: float | None) -> bool:
        """A person may take days, so the claim is given up rather than renewed all that time."""
        waiting_for = self._progress().undecided_gates()
        await self._tenure.release()
        try:
            async with asyncio.timeout(timeout):
                while self._progress().undecided_gates() == waiting_for:
                    if await self._watcher.next_notification(self._reader.sequence) is None:
                        return False
        except TimeoutError:
            return False
        await self._take_over(retry=False)
        return True

    async def _end(self) -> None:
        progress = self._progress()
        await self._tenure.release()
        if not progress.is_complete():
            stuck = [node for node, status in progress.statuses.items() if status.state != "done"]
            why = f"{listing(stuck)} did not finish" if stuck else "a delivery was refused"
            await self._model.control.abort(f"the plan is stuck: {why}")

    async def _set(self, changes: Callable[[], Mapping[str, NodeStatus]]) -> None:
        def commands() -> list[Command]:
            return [Put(STATUS, node, status) for node, status in changes().items()]

        await self._tenure.commit(ORCHESTRATOR, commands)
        self._report()

    async def _abandon_attempts(self) -> None:
        running, self._running = self._running, {}
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _leave(self) -> None:
        await self._chores.stop()
        with suppress(BlackboardError, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                await self._tenure.release()

    def _progress(self) -> Progress:
        return Progress(self._graph, self._reader, layout.statuses(self._reader, self._plan))

    def _version(self, node: str) -> int:
        entry = self._reader.keys(STATUS).entry(node)
        return entry.version if entry else 0

    def _report(self) -> None:
        if self._on_status is not None:
            for node, status in self._progress().statuses.items():
                if self._reported.get(node) != status:
                    self._reported[node] = status
                    self._on_status(node, status)


def _few(faults: Sequence[str]) -> list[str]:
    kept = [loggable(fault) for fault in faults[:MOST_FAULTS_KEPT]]
    more = len(faults) - len(kept)
    return [*kept, f"and {more} more"] if more else kept
