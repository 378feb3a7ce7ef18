"""Runs the measurements, each with a scratch folder of its own, and prints their tables."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import costs
import peers
import race
from report import Race, Row, chart, table
from rig import Rig, scratch_rig
from steps import steps
from top_load import top
from wide import wide

Measurement = Callable[[Rig], Iterator[Row | Race]]
RACES: list[Measurement] = [race.start, race.batch, race.kill, race.stop, race.escape, race.listing]
OWN: list[Measurement] = [
    costs.rest,
    costs.flood,
    costs.events,
    costs.recovery,
    costs.parent,
    costs.sandbox,
    costs.history,
    top,
]


def main() -> None:
    by_name = {measurement.__name__: measurement for measurement in [*RACES, *OWN, steps, wide]}
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(by_name)}; by default all but the last two")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the races as SVG")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(by_name):
        parser.error(f"no measurement is called {unknown.pop()}")
    chosen = [by_name[name] for name in args.names] or RACES + OWN
    if set(chosen) & {*RACES, steps} and (missing := [name for name in peers.PROGRAMS if not shutil.which(name)]):
        sys.exit(f"bench: missing {', '.join(missing)}; the top of scripts/bench says where to get them")

    results: list[Row | Race] = []
    for measurement in chosen:
        print(f"bench: {measurement.__name__}", file=sys.stderr)
        with scratch_rig(args.build.resolve()) as rig:
            results.extend(measurement(rig))
    races = [result for result in results if isinstance(result, Race)]
    print(table(("Work", "By", "Time", "Of task-spooler's"), [row for each in races for row in each.rows()]))
    print(
        table(("Work", "subvisor", "Compared with", "Ratio"), [row for row in results if not isinstance(row, Race)]), end=""
    )
    if args.chart:
        args.chart.write_text(chart(races))


if __name__ == "__main__":
    main()
