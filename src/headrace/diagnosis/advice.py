"""What would make a slow stage faster. Each rule gives advice only where it would help."""

from __future__ import annotations

import math
from collections.abc import Iterator

from headrace.diagnosis.facts import Facts, Work
from headrace.diagnosis.pixels import pixel_advice
from headrace.graph.access import is_generator
from headrace.graph.interfaces import Acting
from headrace.graph.node import Node
from headrace.graph.traits import Role

MOSTLY_WAITING = 0.7
QUICK_CALL_SECONDS = 50e-6
MOST_SUGGESTED_CALLS = 256
MOST_FACTOR = 8.0


def advice_for(stage: Work, facts: Facts, factor: float) -> tuple[str, ...]:
    """`factor` is how many times faster the pipeline should be."""
    pixels = tuple(pixel_advice(stage, facts))
    width = _widening(stage, facts, min(factor, MOST_FACTOR))
    # To cache finished samples would store each frame as often as samples use it.
    is_sampled = pixels and any(work.node.traits.samples for work in facts.stages)
    caching = () if is_sampled else _caching(stage, facts)
    return *pixels, *width, *_batching(stage, facts), *_filtering(stage, facts), *caching


def _widening(stage: Work, facts: Facts, factor: float) -> Iterator[str]:
    node, wanted = stage.node, math.ceil(1.2 * factor * stage.width)
    waits = stage.blocked > MOSTLY_WAITING * stage.seconds
    if (concurrency := node.traits.concurrency) > 1 and waits:
        yield f"Raise the concurrency of {stage.label} from {concurrency} to about {wanted}."
    elif node.traits.role is Role.MAP and waits:
        calls = min(MOST_SUGGESTED_CALLS, 2 * wanted)
        yield f"{stage.label} mostly waits, so let its calls overlap: map(fn, concurrency={calls})."
    elif not facts.workers:
        return
    elif is_generator(node) or (stage.assignment.most == 1 and stage.assignment.in_pool):
        yield (
            "A generator runs on one worker, so more workers would not help. Move its work into a "
            "map after it, or run several: hr.range(n).interleave(fn)."
        )
    elif not stage.assignment.in_pool:
        yield (
            f"{stage.label} depends on order and runs on one thread, so more workers would not "
            "help. Move its work into a map, or cache() before it so that it works by position."
        )
    elif node.traits.role is Role.GENERATE and stage.assignment.most <= facts.workers:
        cycle = stage.assignment.most
        more = "the number of actors" if isinstance(node, Acting) else "interleave's cycle"
        yield f"Only {cycle} of its iterators are open at once. Raise {more}."
    elif facts.mode == "thread" and not waits:
        yield 'Threads share one GIL with the consumer. Use mode="process".'
    elif waits:
        yield f"{stage.label} mostly waits, so more workers would help: workers={wanted}."
    elif facts.workers < facts.cores and facts.workers_are_fixed:
        most = min(wanted, facts.cores)
        yield f"More workers would help: workers={most}, or leave workers out."
    elif facts.workers >= facts.cores:
        yield f"All {facts.cores} cores are in use, so more workers would not help."


def _batching(stage: Work, facts: Facts) -> Iterator[str]:
    def is_quick(work: Work) -> bool:
        return work.node.traits.calls_by_row and 0 < work.seconds_each < QUICK_CALL_SECONDS

    quick = [
        work for work in facts.stages if is_quick(work) and work.assignment == stage.assignment
    ]
    if quick and 2 * sum(work.seconds for work in quick) >= stage.seconds:
        names = ", ".join(dict.fromkeys(work.label for work in quick))
        yield (
            f"Calls this short are mostly Python's overhead. Write {names} for many rows at once, "
            "and pass batched=True."
        )


def _filtering(stage: Work, facts: Facts) -> Iterator[str]:
    if _filters_a_stream(stage.node) or not stage.node.inputs:
        return
    for later in facts.stages:
        drops = _filters_a_stream(later.node) and 2 * later.elements_out < later.elements_in
        if drops and stage.node in later.node.walk():
            share = 1 - later.elements_out / later.elements_in
            yield (
                f"{later.label} drops {share:.0%} of what {stage.label} has worked on. "
                "Filter before that stage, if the test can be made there."
            )
            return


def _filters_a_stream(node: Node) -> bool:
    return node.traits.role is Role.FILTER and not node.output.indexed


def _is_map_or_filter(node: Node) -> bool:
    return node.traits.role is Role.MAP or (
        _filters_a_stream(node) and not node.traits.seeds_globals
    )


def _caching(stage: Work, facts: Facts) -> Iterator[str]:
    if stage.once or stage.node.output.endless or stage.node.output.in_memory:
        return
    if any(node.traits.role is Role.GENERATE for node in stage.node.walk()):
        return  # nobody can tell whether those end, or give the same again
    if stage.node.output.epoch_dependent is None:
        last = stage
        for later in facts.stages[facts.stages.index(stage) + 1 :]:
            if not _is_map_or_filter(later.node) or later.node.inputs != (last.node,):
                break
            last = later
        yield (
            f"Its output is the same in every epoch, so cache() after {last.label} would compute "
            "it once; cache(path) if it is too large for memory."
        )
    elif stage.node.output.epoch_dependent == "shuffle" and _is_map_or_filter(stage.node):
        yield f"Move the shuffle after {stage.label}, and cache() between them to compute it once."
