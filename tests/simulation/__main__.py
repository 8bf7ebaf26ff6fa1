"""Run many seeds of the simulation, or replay one."""

import argparse
import sys
import traceback
from collections import Counter

from tests.simulation.scenario import simulate

COMMAND = "python -m tests.simulation"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many (default: 10,000)")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="replay this one and print its log")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    replaying = options.seed is not None
    seeds = [options.seed] if replaying else range(options.first, options.first + options.seeds)
    tally = Counter()
    for done, seed in enumerate(seeds, 1):
        history, error = simulate(seed)
        if replaying:
            print(*history.lines, sep="\n")
        if error is not None:
            traceback.print_exception(error)
            print(f"Seed {seed} fails. Replay it with: {COMMAND} --seed {seed}")
            return 1
        tally += history.tally
        if done % 500 == 0:
            print(f"{done:,} of {len(seeds):,}", file=sys.stderr)
    for what, times in sorted(tally.items()):
        print(f"{times:12,} {what}")
    print(f"Seeds passed: {len(seeds):,}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
