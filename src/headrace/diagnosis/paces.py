"""Tells the waits that a `rate` or a server has asked for from a stage's own time."""

from headrace.diagnosis.facts import Work
from headrace.graph.context.pacing import Pace, Paced
from headrace.graph.context.tally import Totals, Waited
from headrace.support.wording import format_seconds, printable


def without_waits(stages: list[Work], totals: Totals) -> list[Work]:
    stages = stages.copy()
    for pace, waited in totals.waits:
        own = [i for i, w in enumerate(stages) if isinstance(w.node, Paced) and w.node.pace == pace]
        # A map in a nested dataset is timed as a part of the stage that reads it.
        own = own or [max(range(len(stages)), key=lambda i: stages[i].blocked)]
        seconds = sum(stages[i].seconds for i in own)
        for i in own:
            work = stages[i]
            part = work.seconds * min(1.0, waited.seconds / max(1e-9, seconds))
            stages[i] = work._replace(
                seconds=work.seconds - part, blocked=max(0.0, work.blocked - part)
            )
    return stages


def least_seconds(pace: Pace, waited: Waited) -> float:
    """What the calls so far would have taken, however many workers had made them."""
    return waited.held + (waited.permits / pace.rate if pace.rate else 0.0)


def explain(pace: Pace, waited: Waited, seconds: float) -> str:
    """`seconds` is how long the consumer has been at it."""
    stage = printable(pace.stage, 50)
    if 2 * waited.held > least_seconds(pace, waited):
        cause = (
            f"The server sets the pace: the calls of {stage} were held for about "
            f"{format_seconds(waited.held)}, as Retry-After or retry_on asked."
        )
    elif 2 * least_seconds(pace, waited) < seconds:
        return (
            f"The pipeline waits for the rate that you chose: rate={pace.rate:g} in "
            f"{stage}. It makes only {waited.permits / seconds:.3g} calls a second, as each asks "
            "the loader for its turn, which takes time too."
        )
    else:
        cause = f"The pipeline runs at the rate that you chose: rate={pace.rate:g} in {stage}."
    return f"{cause} More workers, more concurrency or a larger buffer would gain nothing."
