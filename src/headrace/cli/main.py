"""The command's arguments, and its way from an outcome to an exit code."""

from __future__ import annotations

import argparse
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NoReturn

from headrace.cli import check, convert, view
from headrace.cli.inspecting.command import inspect
from headrace.cli.outcome import CommandError, Exit, Outcome
from headrace.cli.printing import print_json, print_lines, print_warning
from headrace.cli.profiling import DEFAULT_SECONDS, profile

_BROKEN_PIPE = 141
_EXIT_CODES = """exit codes:
  0    all is well
  1    the data is damaged or incomplete, or the pipeline raised or gave nothing
  2    a wrong argument, path or name
  3    no format that the command reads
  4    a library is not installed
  5    profile with --step-ms: the verdict is "producer" or "bursts"
  130  interrupted"""

_JSON_HELP = (
    "print one JSON object, with version, exit_code, and error if the command cannot finish"
)

_DETAILS = {
    "inspect": """\
Files whose paths differ only in numbers count as one dataset, as do more than
30 files with one suffix in one folder. Fields are inferred from the first
20,000 elements, or from 3 seconds of reading. None in a shape marks an axis
that varies. --verify does not decode the images of TFDS and RLDS; check does.

--json adds:
  datasets     each with path, format, count, splits, fields, meta, load, faults
               and more; count is null if counting would take long
  other_files  up to 100 files that belong to no dataset, of other_file_count""",
    "check": """\
kinds of damage (exit code 1):
  missing         a local file is absent
  unreadable      a file, value or frame cannot be read
  frame_count     a video has more or fewer frames than rows
  not_finite      a value is NaN or infinite
  unlike_columns  an episode's columns, dtypes or shapes differ from most others

kinds of warning (exit code 0):
  spare_frame     a video has one frame too many
  time_jump       a time fails to rise, or rises by over 1.5 median gaps
  wrong_rate      timestamp disagrees with fps by over 10%
  empty           an episode has no steps
  duplicate       an episode copies another in any split, but for indices and times
  constant        a dimension never changes in the dataset
  idle            no action or state moves for a second, or 20 steps without fps

--json adds:
  damage, warnings, counts
                  the numbers of findings, by severity and by kind
  findings        each with kind, severity, split, episode, name, file, column,
                  steps, dimensions, problem and fix; steps has up to 100 ranges
  findings_left_out
                  the number of findings beyond 10,000 of a kind
  splits          for each split, or for "all": episodes, steps, keep and clips;
                  keep has the episodes that are not damaged, empty or duplicates,
                  and clips their [episode, start, stop] that are not idle""",
    "view": """\
The page lists up to 200 episodes, and plays as many as fit. To see more of an
episode, name fewer with --episodes.

--json adds output, bytes, episodes, listed, played, thinned and unreadable.""",
    "convert": "--json adds path, episodes, bytes and other_splits.",
    "profile": """\
The file runs without its __main__ block, and what it prints goes to stderr.
Ctrl-C ends the run early, and still prints the result.

--json adds step_ms, elements, seconds, elements_per_second, startup_seconds,
stats, report, trace, and ended_by: "data", "steps", "seconds" or "interrupted".""",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = print_warning  # type: ignore[assignment]
            return _run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # as under `head`; Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def _run(argv: Sequence[str]) -> Exit:
    try:
        options = _parser().parse_args(argv)
        outcome: Outcome = options.run(options)
    except CommandError as refusal:
        if "--traceback" in argv and refusal.__cause__:
            text = "".join(traceback.format_exception(refusal.__cause__))
            print_lines(text.splitlines(), to_stderr=True)
        return _refuse(refusal, as_json="--json" in argv)
    except KeyboardInterrupt:
        return _refuse(CommandError(Exit.INTERRUPTED, "Interrupted."), as_json="--json" in argv)
    if options.json:
        print_json(outcome.code, outcome.document)
    else:
        print_lines(outcome.lines)
    return outcome.code


def _refuse(refusal: CommandError, *, as_json: bool) -> Exit:
    print_lines([f"headrace: {refusal}"], to_stderr=True)
    if as_json:
        print_json(refusal.code, {"error": str(refusal)})
    return refusal.code


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(Exit.USAGE, f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="headrace", description="Looks into data, and into pipelines.")
    parser.add_argument("--version", action="version", version=metadata.version("headrace"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., Outcome], purpose: str) -> argparse.ArgumentParser:
        each = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=f"{_DETAILS[name]}\n\n{_EXIT_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        each.add_argument("--json", action="store_true", help=_JSON_HELP)
        each.set_defaults(run=run)
        return each

    add = command("inspect", inspect, "show what some data holds, and how to load it").add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a folder, a pattern or a URL")
    add("--verify", action="store_true", help="read everything, and check every checksum")

    for name, module, purpose in (
        ("check", check, "find what is wrong with a dataset of episodes, and where"),
        ("view", view, "write a page that plays episodes"),
        ("convert", convert, "write episodes as LeRobot or RLDS"),
    ):
        module.add_arguments(command(name, module.run, purpose).add_argument)

    add = command("profile", profile, "run a pipeline, and say what holds it up").add_argument
    add("target", metavar="FILE.py:NAME", help="a Dataset, a Loader or a function that gives one")
    add("--step-ms", type=_number(float, 0), default=0.0, metavar="MS", help=_STEP_HELP)
    add("--steps", type=_number(int, 1), metavar="N", help="stop after this many elements")
    add("--seconds", type=_number(float, 0), metavar="S", help=_SECONDS_HELP)
    add("--report", metavar="PATH", help="write the HTML report there")
    add("--trace", metavar="PATH", help="write a trace for Perfetto there")
    add("--traceback", action="store_true", help="show the traceback if the pipeline fails")
    for_prefetch = "for a Dataset, as in prefetch"
    add("--workers", type=_number(int, 0), metavar="N", help=for_prefetch)
    add("--mode", help=for_prefetch)
    add("--size", type=_number(int, 1), metavar="N", help=for_prefetch)
    add("--memory", metavar="4GB", help=for_prefetch)
    add("--timeout", type=_number(float, 0), metavar="S", help=for_prefetch)
    return parser


_STEP_HELP = "sleep this long for each element, as a training step (default: 0, for the top speed)"
_SECONDS_HELP = f"stop this long after the first element (default: {DEFAULT_SECONDS}, or --steps)"


def _number(kind: Callable[[str], float], least: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not least <= number <= 10**12:
            whole = "whole " * (kind is int)
            raise argparse.ArgumentTypeError(
                f"expected a {whole}number from {least} up, but got {text!r}"
            )
        return number

    return parse
