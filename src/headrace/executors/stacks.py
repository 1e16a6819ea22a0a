"""Where the workers are, for the error of a loader that has waited too long."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from pathlib import Path

from headrace.support.system.threads import CALL_THREAD
from headrace.support.wording import printable

_OWN = str(Path(__file__).parents[1])
_PLUMBING = (
    _OWN,
    threading.__file__,
    "<string>",
    "selectors.py",
    "/queue.py",
    "/asyncio/",
    "/futures/",
)
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
MOST_STACKS_A_WORKER = 8

Stack = list[str]
"""Innermost last."""


def of_threads(threads: dict[str, threading.Thread]) -> str:
    """Threads that run concurrent calls belong to no worker in particular, and come last."""
    frames = sys._current_frames()

    def stack(thread: threading.Thread) -> Stack:
        frame = frames.get(thread.ident or 0)
        summary = traceback.extract_stack(frame) if frame else []
        return [_line(each.filename, each.lineno, each.name) for each in summary]

    parts = [_section(title, [stack(thread)]) for title, thread in threads.items()]
    calls = [stack(thread) for thread in threading.enumerate() if thread.name == CALL_THREAD]
    return "\n".join(parts + [_section("Concurrent calls", calls)] * any(map(_is_busy, calls)))


def of_processes(dumps: dict[str, str]) -> str:
    """From what `faulthandler` wrote in each."""
    parts = []
    for title, dump in dumps.items():
        threads = [[_line(*f) for f in _FRAME.findall(part)][::-1] for part in dump.split("\n\n")]
        parts.append(_section(title, threads) if dump else f"{title} does not answer.")
    return "\n".join(parts)


def _line(file: str, line: object, function: str) -> str:
    return printable(f'  File "{file}", line {line}, in {function}')


def is_own_frame(line: str) -> bool:
    """Whether this is a line of a stack, and of none of the user's code."""
    return bool(_FRAME.match(line)) and any(part in line for part in _PLUMBING)


def _is_busy(stack: Stack) -> bool:
    return not all(map(is_own_frame, stack)) or any(
        f"{_OWN}/{package}/" in line
        for line in stack
        for package in ("storage", "formats", "episodes")
    )


def _section(title: str, stacks: list[Stack]) -> str:
    busy = list(dict.fromkeys("\n".join(stack) for stack in stacks if _is_busy(stack)))
    if not busy:
        return f"{title} is in none of the pipeline's functions."
    return f"{title} (most recent call last):\n" + "\n  and\n".join(busy[:MOST_STACKS_A_WORKER])
