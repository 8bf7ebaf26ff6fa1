"""Small plans and workers for the tests of the engine."""

import asyncio
from collections import Counter

from msgspec.structs import replace

from blackboard import Write, follow
from blackboard.plans import Edge, Node, Plan, run_plan

BOARD = "p"
PATIENCE_SECONDS = 10

FINDER = Node("finder", "researcher", "Find facts", writes=["facts"], sources=["crm"])
WRITER = Node(
    "writer",
    "writer",
    "Write the memo",
    depends_on=["finder"],
    reads=["facts"],
    writes=["memo", "open_questions"],
)


def plan_of(*nodes, **options):
    defaults = {"mission": "Onboard Acme.", "success": ["memo"], "sources": ["crm", "mail"]}
    return Plan(nodes=list(nodes or (FINDER, WRITER)), **defaults | options)


def gated(gate="approval"):
    return plan_of(edges=[Edge("finder", "writer", ["facts"], gate)])


def finder_called(name, **changes):
    return replace(FINDER, id=name, **changes)


def fact(name="F1", **changes):
    return {"id": name, "claim": "Acme has 40 seats", "source": "crm#2", "confidence": 1} | changes


def memo(*cites, content="Welcome"):
    return {"content": content, "cites": list(cites)}


async def find(attempt):
    return [Write("facts", fact())]


async def write_memo(attempt):
    return [Write("memo", memo("F1"))]


async def fail(attempt):
    raise RuntimeError("no luck")


class Team:
    """Runs plans on one board. It counts the workers' calls, and keeps their attempts."""

    def __init__(self, store, **workers):
        self.store = store
        self.workers = {"finder": find, "writer": write_memo} | workers
        self.calls = Counter()
        self.attempts = []
        self.moves = []
        self._moved = asyncio.Event()

    async def run(self, plan=None, **options):
        defaults = {
            "store": self.store,
            "board_id": BOARD,
            "workers": dict.fromkeys(self.workers, self._work),
            "sources": {"crm": "the export", "mail": "the inbox"},
            "on_status": self._note,
        }
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await run_plan(plan or plan_of(), **defaults | options)

    def start(self, plan=None, **options):
        return asyncio.create_task(self.run(plan, **options))

    async def until(self, node, state):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (node, state) not in self.moves:
                self._moved.clear()
                await self._moved.wait()

    async def _work(self, attempt):
        self.calls[attempt.node.id] += 1
        self.attempts.append(attempt)
        return await self.workers[attempt.node.id](attempt)

    def _note(self, node, status):
        self.moves.append((node, status.state))
        self._moved.set()


class Held:
    """A worker or check that waits to be let go."""

    def __init__(self, then):
        self.entered, self.go, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._then = then

    async def __call__(self, subject):
        self.entered.set()
        try:
            await self.go.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return await self._then(subject)


def states(result):
    return {node: status.state for node, status in result.nodes.items()}


def contents(reader, level):
    return [item.content for item in reader.read_level(level)]


async def events_of(store, board_id=BOARD):
    return [event async for event in follow(store, board_id, live=False)]
