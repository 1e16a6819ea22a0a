"""Reads the start of a dataset, or all of it, and goes on past its faults."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from headrace.api.dataset import Dataset, Indexed
from headrace.cli.inspecting.summary import MOST_FAULTS, Summary
from headrace.cli.inspecting.values import MOST_FIELDS, FieldSurvey
from headrace.data.blocks import Block, Failure
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope, close_iterator
from headrace.support.progress import Progress

MOST_EXAMINED = 20_000
EXAMINING_SECONDS = 3.0
COUNTING_SECONDS = 3.0
"""Without `--verify`, reading stops after this long."""

MOST_SCANNED_BYTES = 1 << 30


def blocks(dataset: Dataset[Any]) -> Iterator[Block]:
    """Unlike a loop over the elements, this goes on after a `Failure`."""
    with contextlib.closing(Scope()) as scope:
        stream = scope.entering(dataset._node.stream(Run(scope)))
        try:
            yield from stream
        finally:
            close_iterator(stream)


def read(
    dataset: Dataset[Any],
    summary: Summary,
    examine: Callable[[Any], None],
    *,
    verify: bool,
    knows_length: bool = False,
) -> None:
    """Examines the first elements, and counts all unless that would take long."""
    if knows_length and isinstance(dataset, Indexed):
        summary.count = len(dataset)
    count, began = 0, time.monotonic()

    def is_examining() -> bool:
        in_time = not summary.examined or time.monotonic() - began < EXAMINING_SECONDS
        return in_time and summary.examined < MOST_EXAMINED

    with Progress(f"Reading {summary.format}", summary.count) as progress:
        for block in blocks(dataset):
            if isinstance(block, Failure):
                summary.add_fault(block.error)
            elif is_examining():
                for element in block.rows():
                    examine(element)
                    summary.examined += 1
                    if not is_examining():
                        break
            count += len(block)
            progress.show(count)
            if verify:
                continue
            if summary.fault_count > MOST_FAULTS or (knows_length and not is_examining()):
                break
            if time.monotonic() - began > COUNTING_SECONDS:
                break
        else:
            summary.count = count
    if summary.count is None and isinstance(dataset, Indexed):
        summary.count = len(dataset) if summary.bytes <= MOST_SCANNED_BYTES else None


def read_fields(
    dataset: Dataset[Any], summary: Summary, *, verify: bool, knows_length: bool = False
) -> None:
    survey = FieldSurvey()
    try:
        read(dataset, summary, survey.add, verify=verify, knows_length=knows_length)
    finally:
        summary.fields = survey.fields()
    if survey.overflowed:
        summary.notes.append(f"Only the first {MOST_FIELDS:,} fields are listed.")


def check_all(dataset: Indexed[Any], summary: Summary, title: str) -> None:
    with Progress(title, len(dataset)) as progress:
        count = 0
        for block in blocks(dataset):
            if isinstance(block, Failure):
                summary.add_fault(block.error)
            progress.show(count := count + len(block))
