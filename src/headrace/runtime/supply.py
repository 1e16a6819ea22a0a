"""The feeder thread: turns a splitter, or the blocks of the segment before, into units of work."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.core.blocks import Block
from headrace.core.node import Splitter
from headrace.runtime.messages import DATA, Parcel, fatal_parcel
from headrace.runtime.worker import Interrupted

if TYPE_CHECKING:
    from headrace.runtime.feed import Feed


class Unit(NamedTuple):
    contents: Any
    length: int
    outcome: Parcel | None = None
    """A failure from upstream, which keeps its place in the order and needs no worker."""


def supply_units(feed: Feed) -> None:
    job = feed.job
    with contextlib.ExitStack() as stack, contextlib.suppress(Interrupted):
        try:
            if feed.segment.upstream is not None:
                take = _from_feed(stack.enter_context(job.open(feed.segment.upstream, feed.epoch)))
            else:
                take = _from_splitter(copy.deepcopy(feed.segment.splitter))
            while True:
                size, credit = feed.wait_for_room()
                unit = take(size)
                if unit is None:
                    break
                with job.lock:
                    feed.add(unit, credit)
                    job.schedule()
        except Exception as error:
            feed.add(Unit(None, 1, fatal_parcel(job.codec, error)), 0)
        with job.lock:
            feed.end_supply()
            job.schedule()


def _from_splitter(splitter: Splitter | None) -> Callable[[int], Unit | None]:
    def take(size: int) -> Unit | None:
        taken = splitter.take(size) if splitter is not None else None
        return Unit(*taken) if taken else None

    return take


def _from_feed(upstream: Feed) -> Callable[[int], Unit | None]:
    codec = upstream.job.codec
    held: Block | None = None

    def take(size: int) -> Unit | None:
        nonlocal held
        if held is None:
            parcel = upstream.next_parcel()
            if parcel is None:
                return None
            if parcel.kind != DATA:
                return Unit(None, 1, parcel)
            held = codec.receive(parcel)
        block, held = held.split(size)
        return Unit(codec.pack(block, final=False), len(block))

    return take
