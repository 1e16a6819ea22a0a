"""Measures Headrace beside its peers.

Each contender runs in a process of its own, in turn: a second of warm-up, then the steady rate.
Tables give the median of the rounds and their spread. The exit status is 1 when a "must" is
missed, or a contender crashes, hangs or gives wrong output.
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from benchmarks.harness.chart import draw_chart
from benchmarks.harness.isolation import isolate
from benchmarks.harness.report import (
    as_json,
    as_markdown,
    as_summary,
    describe_machine,
    usable_cores,
)
from benchmarks.harness.results import Results
from benchmarks.harness.runner import run_workload
from benchmarks.workloads import WORKLOADS

CHART = Path("build/chart.svg")


def parse_arguments() -> argparse.Namespace:
    listing = [f"  {name:18}{' '.join(w.contenders)}" for name, w in WORKLOADS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["workloads and their contenders:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD", help="default: all")
    add("--rounds", type=int, default=3, metavar="N", help="trials of each contender (default: 3)")
    add("--seconds", type=float, default=1.5, metavar="S", help="time of a trial (default: 1.5)")
    add("--only", nargs="+", default=[], metavar="CONTENDER", help="run only these contenders")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    add("--chart", type=Path, default=CHART, metavar="FILE", help=f"SVG or PNG (default: {CHART})")
    args = parser.parse_args()

    if args.rounds < 1 or not args.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    contenders = {name for workload in args.workloads for name in WORKLOADS[workload].contenders}
    if unknown := set(args.only) - contenders:
        parser.error(f"no contender {min(unknown)!r}; choose from {', '.join(sorted(contenders))}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"no folder {args.json.parent} for --json")
    if args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart must end in .svg or .png, but is {args.chart}")
    return args


def main() -> int:
    args = parse_arguments()
    isolate()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each trial would compile its library
    # Unwind as on Ctrl-C, which ends the running trial and removes the generated data.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    machine = describe_machine()
    print(f"{machine}. Rounds: {args.rounds} of {args.seconds:g} s.\n", flush=True)
    done: list[Results] = []
    for workload in (WORKLOADS[name] for name in args.workloads):
        names = [name for name in workload.contenders if not args.only or name in args.only]
        if not names:
            continue
        done.append(run_workload(workload, names, args.rounds, args.seconds))
        print(as_markdown(done[-1]), end="\n\n", flush=True)
        if args.json:
            report = {results.workload.name: as_json(results) for results in done}
            run = {"machine": machine, "seconds": args.seconds, "workloads": report}
            args.json.write_text(json.dumps(run, indent=2) + "\n")
    if len(done) > 1:
        print(as_summary(done), end="\n\n")
    if charted := [v for results in done for v in results.verdicts() if v.target.charted]:
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        caption = f"{usable_cores()} cores. Medians of {args.rounds} rounds; lines span the rounds."
        draw_chart(charted, caption, args.chart)
        print(f"The chart is in {args.chart}.")
    if failed := [results.workload.name for results in done if not results.passed]:
        print(f"Missed a must or failed: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
