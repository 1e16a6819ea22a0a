"""`flat_map` and `interleave`: each element opens into a stream of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.core.arguments import stage_name, whole_number
from headrace.core.blocks import Block, Failure, Rows, as_rows, separate_failures
from headrace.core.keys import counted_keys, extend, hash_ints
from headrace.core.live import Live, read_lives
from headrace.core.node import POSITIONS_PER_READ, Node, Recipe, Stage
from headrace.core.passes import refuse_unpinned
from headrace.core.run import HIDDEN_EPOCH, Run
from headrace.core.scope import close_iterator
from headrace.operators.sources import iterator_of

MOST_OPEN_UNASKED = 256


class Expand(Stage):
    """`open_inner(element, run)` gives the blocks that an element stands for, with their keys."""

    order_free = True

    run_length = 1
    _cycle: int | None = 1

    def __init__(self, name: str, parent: Node, open_inner: Callable[..., Any]) -> None:
        super().__init__(name, parent)
        self.indexed = False
        self._open_inner = open_inner

    @property
    def opens_all(self) -> bool:
        return self._cycle is None

    def cycle(self) -> int:
        if self._cycle is not None:
            return self._cycle
        known = self.parent.indexed and not self.parent.endless
        if not known or self.parent.length() > MOST_OPEN_UNASKED:
            got = f"{self.parent.length():,}" if known else "an unknown number"
            raise ValueError(
                f"{self.name} opens all its inputs at once, which is for at most "
                f"{MOST_OPEN_UNASKED}, but there are {got}. Say how many to open: cycle=16."
            )
        return max(1, self.parent.length())

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        if self.parent.indexed and not self.parent.endless:
            return self.with_inputs(permute(self.parent))
        return super().with_pieces_permuted(permute)

    def stream(self, run: Run) -> Iterator[Block]:
        each = run.wanting(1)
        inners = (read_lives(inner, each) for inner in self._inners(self.parent.stream(each), each))
        return weave(inners, self.cycle(), self.run_length, run)

    def task(self, unit: Any, run: Run) -> Iterator[Block | Live]:
        """The inner streams of one unit of the input, end to end."""
        for inner in self._inners(self.parent.read_unit(unit, run), run):
            yield from inner

    def _inners(self, blocks: Iterator[Block], run: Run) -> Iterator[Iterator[Block | Live]]:
        for block in blocks:
            block = block.opened()
            if isinstance(block, Failure):
                yield iter([block])
                continue
            for key, element in zip(block.keys.tolist(), block.rows(), strict=True):
                yield self.inner(element, key, run)

    def inner(self, element: Any, key: int, run: Run) -> Iterator[Block | Live]:
        blocks: Iterator[Block] = self._open_inner(element, run)
        return blocks


class ExpandByFunction(Expand):
    """A user's `fn(element)` gives any iterable, or a dataset."""

    def __init__(
        self, operator: str, parent: Node, fn: Callable[[Any], Any], cycle: int | None, run: int
    ) -> None:
        super().__init__(stage_name(operator, fn), parent, fn)
        self._cycle = None if cycle is None else whole_number(cycle, "interleave's cycle", 1)
        self.run_length = whole_number(run, "interleave's run", 1)
        if cycle is None and not any(node.hidden for node in parent.walk()):
            self.cycle()

    def inner(self, element: Any, key: int, run: Run) -> Iterator[Block | Live]:
        try:
            inner = self._open_inner(element)
            if isinstance(inner, Recipe):
                yield from self._of_dataset(inner._node, key, run)
            elif type(inner) in (list, tuple, range, np.ndarray):
                for start in range(0, len(inner), POSITIONS_PER_READ):
                    part = list(inner[start : start + POSITIONS_PER_READ])
                    yield Rows(part, extend(key, counted_keys(start, len(part))))
            else:
                live = Live(iterator_of(inner, run, f"The function of {self.name}"), key)
                try:
                    yield live
                finally:
                    close_iterator(live.iterator)
                if live.error is not None:
                    yield Failure.at(self.name, key, live.error)
        except Exception as error:
            yield Failure.at(self.name, key, error)

    def _of_dataset(self, node: Node, key: int, run: Run) -> Iterator[Block]:
        if run.epoch < 0:
            refuse_unpinned(node, "cache")
        epoch = HIDDEN_EPOCH if run.epoch < 0 else hash_ints(run.epoch, key)
        blocks, made = node.stream(run.at_epoch(epoch)), 0
        try:
            for block in blocks:
                if isinstance(block, Failure):
                    block = Failure.at(self.name, key, block.error)
                made += len(block)
                yield block.with_keys(extend(key, counted_keys(made - len(block), len(block))))
        finally:
            close_iterator(blocks)


def weave(
    inners: Iterator[Iterator[Block]], cycle: int, run_length: int, run: Run
) -> Iterator[Block]:
    """Takes `run_length` elements in turn from each of `cycle` open inner streams."""
    if cycle == 1:
        for inner in inners:
            yield from inner
        return
    slots: list[_Slot | None] = [None] * cycle
    items: list[Any] = []
    keys: list[int] = []
    given, more = 0, True

    def flush() -> Iterator[Block]:
        nonlocal items, keys, given
        blocks = separate_failures(items, np.array(keys, np.uint64))
        given, items, keys = given + len(keys), [], []
        return blocks

    try:
        while more or any(slots):
            for i, slot in enumerate(slots):
                needed = run_length
                while needed and (slot or more):
                    # What is ready goes out before a call that may block, if it is of use alone.
                    if not (slot and slot.items) and given % run.want + len(keys) >= run.want:
                        yield from flush()
                    if slot is None:
                        opened = next(inners, None)
                        more = opened is not None
                        slot = slots[i] = None if opened is None else _Slot(opened)
                    elif slot.items:
                        items.append(slot.items.pop())
                        keys.append(slot.keys.pop())
                        needed -= 1
                    elif not slot.refill():
                        slots[i] = None
                        break
        yield from flush()
    except Exception:
        yield from flush()
        raise
    finally:
        for slot in filter(None, slots):
            close_iterator(slot.blocks)


class _Slot:
    """An open inner stream, with its next elements in reverse."""

    __slots__ = ("blocks", "items", "keys")

    def __init__(self, blocks: Iterator[Block]) -> None:
        self.blocks = blocks
        self.items: list[Any] = []
        self.keys: list[int] = []

    def refill(self) -> bool:
        block = next(self.blocks, None)
        if block is None:
            return False
        rows = as_rows(block)
        self.items, self.keys = rows.items, rows.keys[::-1].tolist()
        self.items.reverse()
        return True
