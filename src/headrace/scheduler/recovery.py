"""What the scheduler can tell about the tasks that were lost with a worker.

It names their positions, and gives the ranges that the next job should redo in smaller tasks.
"""

from headrace.data.keys import describe_key
from headrace.protocol.losses import NARROWING, BisectRange, BisectRanges
from headrace.scheduler.tasks import Task


def bisect_ranges_for(lost: list[Task]) -> BisectRanges:
    ranges: BisectRanges = {}
    for task in lost:
        segment, span = task.segment, task.span
        if not segment.is_one_task:
            own = BisectRange(span.start, span.end, -(-task.length // NARROWING))
            other = ranges.get((segment.number, None), own)
            ranges[segment.number, None] = BisectRange(
                min(own.start, other.start), max(own.stop, other.stop), max(own.most, other.most)
            )
        if segment.may_block and task.length == 1 and task.credits:
            made, allowed = span.given + task.made, max(1, task.credits[0].elements)
            most = -(-allowed // NARROWING)
            ranges[segment.number, span.start] = BisectRange(made, made + allowed, most)
    return ranges


def is_traced(task: Task, ranges: BisectRanges) -> bool:
    """Whether the range is down to one element, so that each call should be announced."""
    segment, span = task.segment, task.span
    if segment.may_block or segment.is_one_task:
        within, count = ranges.get((segment.number, span.start)), span.given + task.made
    else:
        within, count = ranges.get((segment.number, None)), span.start
    return within is not None and within.singles_out(count)


def whereabouts(task: Task) -> str:
    if task.calling is not None:
        stage, key = task.calling
        return f"in stage {stage}{describe_key(key) or _positions(task)}"
    return f"with work of stage {task.segment.name}{_positions(task)}"


def _positions(task: Task) -> str:
    span, text = task.span, ""
    if not task.segment.is_one_task:
        more = f"s {span.start} to {span.end - 1}" if task.length > 1 else f" {span.start}"
        text = f", at position{more}"
    if task.segment.may_block and task.length == 1:
        text += f", after {span.given + task.made} of its elements"
        if task.credits and task.credits[0].elements > 1:
            text += f" and within the next {task.credits[0].elements}"
    return text
