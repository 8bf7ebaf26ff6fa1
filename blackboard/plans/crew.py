"""The application's side of a plan: its workers, sources, tools and checks."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from blackboard.core.commands import Write
from blackboard.core.errors import ArgumentTypeError, describe, listing, loggable
from blackboard.plans.attempts import Attempt
from blackboard.plans.faults import faults_from
from blackboard.plans.problems import Place, Problem
from blackboard.plans.spec import Plan

logger = logging.getLogger("blackboard")

Worker: TypeAlias = Callable[[Attempt], Awaitable[Iterable[Write] | None]]
Check: TypeAlias = Callable[[Any], object]


@dataclass(frozen=True)
class Crew:
    workers: Mapping[str, Worker]
    sources: Mapping[str, Any]
    tools: Mapping[str, Any]
    checks: Mapping[str, Check]

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not isinstance(given, Mapping):
                raise ArgumentTypeError(
                    f"{name} must be a dict by name, not {type(given).__name__}"
                )

    def gaps(self, plan: Plan) -> Iterator[Problem]:
        """What the plan names and the application has not given."""
        for index, node in enumerate(plan.nodes):
            place = ("nodes", index)
            if not callable(self.workers.get(node.id)):
                message = f"node {node.id!r} has no worker; there are {listing(self.workers)}"
                yield Problem(message, place)
            for what, given in ("sources", self.sources), ("tools", self.tools):
                if missing := set(getattr(node, what)) - given.keys():
                    message = f"node {node.id!r} needs {listing(missing)} in {what}"
                    yield Problem(message, (*place, what))
            yield from self._missing_check(node.check, (*place, "check"))
        for index, edge in enumerate(plan.edges):
            yield from self._missing_check(
                edge.guard and edge.guard.check, ("edges", index, "gate")
            )

    async def work(self, attempt: Attempt) -> list[str]:
        """Run the worker and stage what it returns. If it raises, that is the attempt's fault."""
        node = attempt.node
        limit = asyncio.timeout(node.timeout)
        try:
            async with limit:
                returned = await _called(self.workers[node.id], attempt)
            for write in [returned] if isinstance(returned, Write) else returned or ():
                if not isinstance(write, Write):
                    return [f"a worker returns Write commands or None, not {type(write).__name__}"]
                attempt.write(write.level, write.content)
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if limit.expired():
                return [f"it took longer than its timeout of {node.timeout:g} s"]
            logger.warning("the worker of node %r raised", node.id, exc_info=error)
            return [f"the worker raised {describe(error)}"]
        return []

    async def check(self, check: Check | str | None, subject: object) -> list[str]:
        if check is None:
            return []
        try:
            answer = await _called(self.checks[check] if isinstance(check, str) else check, subject)
            return [loggable(fault) for fault in faults_from(answer)]
        except Exception as error:
            logger.warning("a plan's check raised", exc_info=error)
            return [f"the application's check raised {describe(error)}"]

    def _missing_check(self, check: object, place: Place) -> Iterator[Problem]:
        if isinstance(check, str) and not callable(self.checks.get(check)):
            yield Problem(f"checks has no {check!r}, only {listing(self.checks)}", place)


async def _called(function: Callable[[Any], Any], argument: object) -> Any:
    result = function(argument)
    return await result if inspect.isawaitable(result) else result
