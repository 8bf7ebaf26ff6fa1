"""python -m benchmarks"""

import argparse
from functools import partial

from benchmarks import bare, ours
from benchmarks.harness import BARE, OURS, compare


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="shorter and fewer runs")
    quick = parser.parse_args().quick
    seconds, rounds, events = (0.2, 3, 10_000) if quick else (1.0, 5, 100_000)
    workloads = {
        "Writes, one writer": ("writes", {"seconds": seconds, "writers": 1}),
        "Writes, 64 writers": ("writes", {"seconds": seconds, "writers": 64}),
        "Turns": ("turns", {"seconds": seconds}),
        "Opening": ("opening", {"count": events}),
    }
    for store, url in ("memory", "memory:"), ("SQLite", None):
        for workload, (function, options) in workloads.items():
            contenders = {
                OURS: partial(getattr(ours, function), **options),
                BARE: partial(getattr(bare, function), **options),
            }
            mine, ceiling = compare(workload, store, url, contenders, rounds)
            print(
                f"{store:8}{workload:20}{mine.rate:>10,.0f}/s "
                f"({mine.slowest:,.0f} to {mine.fastest:,.0f}), "
                f"{mine.rate / ceiling.rate:.0%} of a bare loop's {ceiling.rate:,.0f}/s"
            )


if __name__ == "__main__":
    main()
