"""Tells a slow consumer, a slow producer, a bursty one and short epochs apart.

The stages' own times say how fast the pipeline could go if its buffer never held it back. If that
is faster than the consumer and the consumer still waits, either the elements come in bursts, or
the wait is at the start of each epoch, when the buffer is empty.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from headrace.diagnosis import paces
from headrace.diagnosis.advice import advice_for
from headrace.diagnosis.facts import Facts, Work
from headrace.diagnosis.pixels import blame_decoding
from headrace.diagnosis.stats import SlowSide
from headrace.support.wording import format_bytes, format_rate, format_seconds

NOTABLE_WAIT = 0.03
NOTABLE_UNPACKING = 0.3

# The stages' times leave out the loader's own, so they must show this much to spare.
SPARE_CAPACITY = 1.15
BUFFER_MARGIN = 1.5

# An epoch that starts with an empty buffer often stalls again before the buffer has filled.
TURNOVER_SHARE_OF_WAIT = 1 / 3


class Verdict(NamedTuple):
    slow_side: SlowSide
    text: str
    bottleneck: Work | None = None
    advice: tuple[str, ...] = ()


def judge(facts: Facts) -> Verdict:
    needed, slowest = _scarcest(facts)
    if facts.taken and slowest.once <= 0.5:
        # The wait for a pre-pass says nothing of the other stages. Nor does it always show in its
        # own, as the loader itself writes a cache's file and makes its scaled frames.
        opening = max(0.0, facts.opening_seconds - facts.preparing_seconds)
        facts = facts._replace(opening_seconds=opening)
    own, waited = facts.consumer_seconds, facts.stall_seconds + facts.opening_seconds
    if not (needed or facts.waits):
        return Verdict("unknown", "No verdict yet: no stage has finished any work.")
    if not facts.taken:
        text = f"No verdict yet, as nothing has been taken. {_blame(slowest, facts)}"
        return Verdict("unknown", text, slowest if waited or not facts.is_full else None)
    keeps_up = facts.recurring_share < NOTABLE_WAIT and facts.opening_seconds <= own
    if facts.waits and not keeps_up:
        strictest = max(facts.waits, key=lambda each: paces.least_seconds(*each))
        if SPARE_CAPACITY * paces.least_seconds(*strictest) > max(needed, own):
            return Verdict("producer", paces.explain(*strictest, own + waited))
    if not facts.workers:
        return _inline(facts, slowest)
    if keeps_up:
        return _consumer(facts)
    if slowest.once > 0.5:
        text = (
            "The wait was for work that is done only once, such as filling a cache, so later "
            f"epochs will not have it. {_blame(slowest, facts)}"
        )
        return Verdict("producer", text, slowest, advice_for(slowest, facts, 2.0))
    capacity = facts.stages[-1].elements_out / max(1e-9, needed)
    demand = facts.taken / max(1e-9, own)
    if capacity > SPARE_CAPACITY * demand:
        if facts.turnover_seconds > TURNOVER_SHARE_OF_WAIT * facts.recurring_seconds:
            return _short_epochs(facts, slowest)
        return _bursty(facts, slowest, capacity, demand)
    factor = (own + waited) / max(1e-9, own)
    times = f"{factor:.3g}" if factor < 100 else "over 100"
    return Verdict(
        "producer",
        "The producer is too slow on average, so no buffer can help: it makes "
        f"{format_rate(demand / factor)}, and the consumer would take "
        f"{times} times as many. {_blame(slowest, facts)}",
        slowest,
        advice_for(slowest, facts, factor),
    )


def _consumer(facts: Facts) -> Verdict:
    text = (
        f"The consumer is the slow side: after the first element, it waits for "
        f"{facts.recurring_share:.1%} of its time. A faster pipeline or a larger buffer would "
        "gain nothing."
    )
    share = facts.unpacking_seconds / max(1e-9, facts.consumer_seconds)
    advice = (
        f"{share:.0%} of the consumer's time goes into unpacking elements. Batch them before "
        "prefetch, and give arrays and plain containers in place of objects that need pickling."
    )
    return Verdict("consumer", text, None, (advice,) * (share > NOTABLE_UNPACKING))


def _inline(facts: Facts, slowest: Work) -> Verdict:
    waited = facts.stall_seconds + facts.opening_seconds
    share = waited / max(1e-9, waited + facts.consumer_seconds)
    hint = "Leave out workers=0, so that the pipeline runs ahead of the consumer."
    if share < 0.5:
        text = f"The consumer is the slow side: the pipeline takes {share:.1%} of the time."
        return Verdict("consumer", text, None, (hint,) * (share >= NOTABLE_WAIT))
    text = f"The producer is too slow: it takes {share:.0%} of the time. {_blame(slowest, facts)}"
    return Verdict("producer", text, slowest, (hint, *advice_for(slowest, facts, 2.0)))


def _blame(stage: Work, facts: Facts) -> str:
    share = stage.seconds / max(1e-9, sum(each.seconds for each in facts.stages))
    return (
        f"The slowest stage is {stage.label}, with {share:.0%} of the work: "
        f"{format_seconds(stage.seconds_each)} for each of its elements.{blame_decoding(facts)}"
    )


def _scarcest(facts: Facts) -> tuple[float, Work]:
    """The seconds that all work so far needs of what is scarcest, and the stage that needs most.

    Stages compete for the cores, for the workers, and for the threads of their own segment.
    """
    needs: defaultdict[object, dict[int, float]] = defaultdict(dict)
    under_way = facts.recurring_seconds > facts.opening_seconds - facts.turnover_seconds
    for number, stage in enumerate(facts.stages):
        if under_way:  # then pre-passes are not what the consumer waits for
            again = 1 - stage.once
            stage = stage._replace(seconds=stage.seconds * again, blocked=stage.blocked * again)
        needs["cores"][number] = (stage.seconds - stage.blocked) / facts.cores
        if stage.node.traits.concurrency > 1:
            needs[stage.node][number] = stage.seconds / stage.width
            continue
        needs[stage.assignment.segment][number] = stage.seconds / stage.width
        needs["workers"][number] = stage.seconds * stage.assignment.in_pool / max(1, facts.workers)
    by_stage = max(needs.values(), key=lambda seconds: sum(seconds.values()))
    return sum(by_stage.values()), facts.stages[max(by_stage, key=by_stage.__getitem__)]


def _short_epochs(facts: Facts, slowest: Work) -> Verdict:
    text = (
        f"The consumer waits for {facts.recurring_share:.0%} of its time, and the cause is the "
        "start of each epoch. The pipeline is fast enough, but nothing is made ahead of iter(), "
        f"so a larger buffer would not help. {_blame(slowest, facts)}"
    )
    loop = "call batches = iter(loader) once, and take each epoch as itertools.islice(batches, n)"
    if facts.stages[-1].node.output.endless:
        one_iterator = f"Keep one iterator, so that the buffer stays full: {loop}."
    else:
        one_iterator = (
            f"Let the workers run on into the next epoch: put repeat() before prefetch, {loop}. "
            "Shuffles still change with each pass, but set_epoch no longer reaches the workers."
        )
    early = (
        "If other work comes between epochs, such as validation, call batches = iter(loader) "
        "before that work and loop over batches after it. The workers start at iter()."
    )
    return Verdict("epochs", text, slowest, (one_iterator, early))


def _bursty(facts: Facts, slowest: Work, capacity: float, demand: float) -> Verdict:
    behind = _furthest_behind(facts, capacity / demand)
    elements = math.ceil(BUFFER_MARGIN * (facts.buffer_elements + behind * demand))
    needed = _rounded_up(elements * facts.element_bytes)
    size = format_bytes(needed).replace(" ", "")
    if needed <= facts.available_memory:
        advice = (
            f"A buffer of about {elements:,} elements would cover the gaps: "
            f'prefetch(memory="{size}") holds that, with no size. Call fill() before the first '
            "step, and repeat() to keep it full from one epoch to the next.",
        )
    else:
        advice = (f"Covering the gaps would take a buffer of {size}, which is more than is free.",)
    return Verdict(
        "bursts",
        f"The producer is bursty: it can make {format_rate(capacity)} and the consumer takes "
        f"{format_rate(demand)}, but it falls up to {format_seconds(behind)} further behind than "
        f"the buffer covers. {_blame(slowest, facts)}",
        slowest,
        advice if needed <= facts.available_memory else advice + advice_for(slowest, facts, 1.0),
    )


def _furthest_behind(facts: Facts, surplus: float) -> float:
    """Stalls add up, unless the producer had time between them to make up for the last."""
    furthest = behind = end = 0.0
    for start, seconds in facts.stalls:
        behind = max(0.0, behind - (start - end) * (surplus - 1)) + seconds
        furthest, end = max(furthest, behind), start + seconds
    return furthest or facts.opening_seconds


def _rounded_up(nbytes: float) -> float:
    """To two digits, and to no less than lets blocks have their full size."""
    nbytes = max(nbytes, 64e6)
    unit: float = 10 ** (math.floor(math.log10(nbytes)) - 1)
    return math.ceil(nbytes / unit) * unit
