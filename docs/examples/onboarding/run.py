"""Runs the onboarding plan on the board `onboarding`: python run.py [STORE]"""

import asyncio
import sys
from pathlib import Path

from workers import checks, sources, workers

from blackboard import open_store
from blackboard.plans import load_plan, run_plan


async def main(store: str) -> int:
    result = await run_plan(
        load_plan(Path(__file__).with_name("plan.yaml")),
        store=open_store(store),
        board_id="onboarding",
        workers=workers,
        sources=sources,
        checks=checks,
    )
    print(result.to_markdown(), end="")
    return 0 if result.complete else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "memory:")))
