"""`headrace check`: what is wrong with a dataset of episodes, and where."""

import argparse
from collections.abc import Callable
from typing import Any

from headrace.cli.checking.findings import Finding
from headrace.cli.checking.parts import chosen, open_parts
from headrace.cli.checking.report import document_of, lines_of
from headrace.cli.checking.running import examined
from headrace.cli.checking.tally import Tally
from headrace.cli.episode_sets import add_choices, as_command_errors
from headrace.cli.outcome import Exit, Outcome


def add_arguments(add: Callable[..., object]) -> None:
    def add_choice(name: str, **options: Any) -> None:
        own = {"help": "only this split (default: all)"} if name == "--split" else {}
        add(name, **options | own)

    add("path", metavar="PATH", help="a LeRobot, RLDS, HDF5 or Zarr dataset")
    add_choices(add_choice)
    add("--workers", type=int, metavar="N", help="as in prefetch (default: as many as help)")


def run(options: argparse.Namespace) -> Outcome:
    tally, faults = Tally(), list[Finding]()
    with as_command_errors():
        parts = open_parts(options.path, options.split, faults)
        for fault in faults:
            tally.note(fault)
        for result in examined(parts, chosen(parts, options.episodes), options.workers):
            tally.add(result)
    tally.finish()
    code = Exit.FAILED if any(kind.is_damage for kind in tally.groups) else Exit.OK
    lines = lines_of(options.path, tally, parts[0].folder if parts else None)
    return Outcome(code, lines, document_of(options.path, tally))
