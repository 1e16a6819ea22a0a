"""`flat_map` and `interleave`: each element opens into a stream of its own.

An inner element's key extends its input's key by its count, so it does not depend on who runs it.
An error ends only its own inner stream, and counts as that stream's last element. A resume opens
each unfinished stream again, and replays what it had given unless it can go straight there.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Failure, Rows
from headrace.data.digests import running_digests
from headrace.data.keys import Positions, counted_keys, hash_ints
from headrace.data.results import detach
from headrace.graph.access import POSITIONS_PER_READ, open_input
from headrace.graph.context.run import PREPASS_EPOCH, Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import Expanding
from headrace.graph.live import LiveIterator, read_live
from headrace.graph.node import Node, Recipe
from headrace.graph.prepass import has_prepass, refuse_epoch_dependent
from headrace.graph.reordering import read_remainder
from headrace.graph.round_robin import OpenStream, round_robin
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks, StateLog, by_value
from headrace.graph.state.records import States
from headrace.graph.state.remainder import InputSpan, Remainder, remainders
from headrace.graph.state.rereading import replaying
from headrace.graph.traits import Role, Traits
from headrace.operators.adjacency import Rekeying, in_runs, unknown_neighbours
from headrace.operators.calls.iterating import iterator_of
from headrace.support.arguments import stage_name, whole_number
from headrace.support.errors import Diverged
from headrace.support.tags import STAGE, tagged

MOST_OPEN_UNASKED = 256

Parts = Generator[Block | LiveIterator, None, None]


class Expand(Expanding):
    """`open_inner(element, run)` gives the blocks that an element stands for, with their keys."""

    traits = Traits(order_free=True, reads_again=True)

    def __init__(self, name: str, parent: Node, open_inner: Callable[..., Any]) -> None:
        super().__init__(name, parent)
        self._open_inner = open_inner

    def cycle(self) -> int:
        if self._cycle is not None:
            return self._cycle
        known = self.parent.output.indexed and not self.parent.output.endless
        if not known or self.parent.length() > MOST_OPEN_UNASKED:
            got = f"{self.parent.length():,}" if known else "an unknown number"
            raise ValueError(
                f"{self.name} opens all its inputs at once, which is for at most "
                f"{MOST_OPEN_UNASKED}, but there are {got}. Say how many to open: cycle=16."
            )
        return max(1, self.parent.length())

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        if self.parent.output.indexed and not self.parent.output.endless:
            return self.with_inputs(permute(self.parent))
        return super().with_pieces_permuted(permute)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        rest, each = Remainder.at(cursor.position), run.wanting(1)
        if self.cycle() == 1 and len(rest.spans) == 1:
            return super().stream(each, cursor)
        streams = self._open_streams(rest, each, cursor)
        return round_robin(streams, rest, self.cycle(), self.run_length, run, cursor)

    def _open_streams(self, rest: Remainder, run: Run, cursor: Cursor) -> Iterator[OpenStream]:
        source = cursor.upstream(*rest.input_position)
        begun = {span.start: span for span in rest.spans}
        for first, block in read_remainder(rest, self.parent, run, source):
            for number, opener in enumerate(self._openers(block, run), first):
                span = begun.get(number, InputSpan(number))
                inner = cursor.upstream(span.given, span.inner)
                blocks = read_live(opener(inner), run)
                yield OpenStream(number, source.state_at(number), blocks, inner)

    def iterate(self, split: Any, run: Run, cursor: Cursor) -> Iterator[Block | LiveIterator]:
        """The inner streams of one split of the input, or of all of it, end to end."""
        rest = Remainder.at(cursor.position)
        blocks, source = open_input(self.parent, split, run, cursor, rest.input_position)
        inner, given = cursor.upstream(rest.spans[0].given, rest.spans[0].inner), cursor.count
        # The input that is being expanded, the count before its first element, and its cursor.
        marks = Marks(given, (source.count, given - inner.count, inner))
        cursor.track(functools.partial(_states, marks, source))
        openers = (opener for block in blocks for opener in self._openers(block, run))
        try:
            for number, opener in enumerate(openers, source.count):
                if cursor.tracked:
                    marks.note(given + 1, (number, given - inner.count, inner))
                start = given - inner.count
                with contextlib.closing(opener(inner)) as parts:
                    for part in parts:
                        given += len(part) if isinstance(part, Block) else 0
                        yield part
                        given = (
                            start + max(part.made, inner.count)
                            if type(part) is LiveIterator
                            else given
                        )
                inner = cursor.upstream()
        finally:
            close_iterator(blocks)

    def _openers(self, block: Block, run: Run) -> Iterator[Callable[[Cursor], Parts]]:
        block = block.opened()
        if isinstance(block, Failure):
            yield lambda cursor: (failure for failure in [block][cursor.count :])
            return
        for key, element in zip(block.keys.tolist(), block.rows(), strict=True):
            yield functools.partial(self.inner, element, key, run)

    def inner(self, element: Any, key: int, run: Run, cursor: Cursor) -> Parts:
        yield from replaying(self._open_inner(element, run), cursor.count, run.scope)


def _states(marks: Marks[tuple[int, int, Cursor]], source: Cursor, counts: Positions) -> States:
    values, which = marks.spread(counts)
    numbers, starts, inners = zip(*values, strict=True)
    number, state = source.as_input(np.array(numbers)[which]).values()
    inner = None
    if not all(each.is_stateless for each in inners):
        inner = by_value(values, which, counts, lambda mark, part: mark[2].states(part - mark[1]))
    return remainders(number, state, [(number, None, counts - np.array(starts)[which], inner)])


@tagged("operators.expand.ExpandByFunction", f"{STAGE} _open_inner _cycle run_length _in_runs")
class ExpandByFunction(Rekeying, Expand):
    """A user's `fn(element)` gives any iterable, or a dataset."""

    traits = Expand.traits._replace(role=Role.GENERATE)

    def __init__(
        self, operator: str, parent: Node, fn: Callable[[Any], Any], cycle: int | None, run: int
    ) -> None:
        super().__init__(stage_name(operator, fn), parent, fn)
        self._cycle = None if cycle is None else whole_number(cycle, "interleave's cycle", 1)
        self.run_length = whole_number(run, "interleave's run", 1)
        if cycle is None and not has_prepass(parent):
            self.cycle()

    def arguments(self) -> dict[str, Any]:
        return {"cycle": self._cycle, "run": self.run_length} if self.interleaves else {}

    def with_keys_in_runs(self) -> Node:
        """No run goes beyond one input, so it does not matter how the inputs came."""
        if self.interleaves:
            raise unknown_neighbours(
                self,
                "takes from its streams in turn",
                "Put window in its function, or use flat_map.",
            )
        return self._keeping_runs(self.parent)

    def inner(self, element: Any, key: int, run: Run, cursor: Cursor) -> Parts:
        made = 0
        try:
            [inner] = _detached_if_a_sequence([self._open_inner(element)])
            if isinstance(inner, Recipe):
                made = cursor.count
                for block in self._of_dataset(inner._node, key, run, cursor):
                    made += len(block)
                    yield block
            elif type(inner) in (list, tuple, range, np.ndarray):
                self._check_or_note(inner, cursor)
                for start in range(cursor.count, len(inner), POSITIONS_PER_READ):
                    part = list(inner[start : start + POSITIONS_PER_READ])
                    yield Rows(part, self._within(key, counted_keys(start, len(part))))
            else:
                iterator = iterator_of(inner, run, f"The function of {self.name}")
                live = LiveIterator(iterator, key, self._within)
                try:
                    live.resume(cursor, self.name, run.scope)
                    yield live
                finally:
                    made = live.made
                    close_iterator(live.iterator)
                if live.error is not None:
                    raise live.error
        except Exception as error:
            if made + 1 != cursor.count:  # or else it is the last thing that was given before
                yield Failure.at(self.name, key, error)

    def _check_or_note(self, elements: Any, cursor: Cursor) -> None:
        """The state within a sequence is a digest of it."""
        if cursor.tracked or cursor.count:
            digest = running_digests([elements], 0).item()
            if cursor.count and type(cursor.state) is int and cursor.state != digest:
                raise Diverged(self.name)
            cursor.state = digest

    def _of_dataset(self, node: Node, key: int, run: Run, cursor: Cursor) -> Iterator[Block]:
        """Only an `Indexed` goes straight to its place. A stream is replayed, as a state could not
        tell whether the function still returns the same stages. Its state is a digest."""
        made, node = cursor.count, in_runs(node) if self._in_runs else node
        if run.epoch < 0:
            refuse_epoch_dependent(node, "cache")
        run = run.at_epoch(PREPASS_EPOCH if run.epoch < 0 else hash_ints(run.epoch, key))
        if node.output.indexed:
            blocks = node.stream(run, START.upstream(made))
        else:
            blocks = self._digested(_ending_in_failure(node, run), node, cursor)
            blocks = replaying(blocks, made, run.scope)
        try:
            for block in blocks:
                counts = block.keys if self._in_runs else counted_keys(made, len(block))
                if isinstance(block, Failure):
                    block = Failure.at(self.name, key, block.error)
                made += len(block)
                yield block.with_keys(self._within(key, counts))
        finally:
            close_iterator(blocks)

    def _digested(self, blocks: Iterator[Block], node: Node, cursor: Cursor) -> Iterator[Block]:
        """By the elements' keys; and by their values where a generator makes up the keys."""
        if not (cursor.tracked or cursor.count):
            yield from blocks
            return
        saved, log, count, digest = cursor.state, StateLog(0, None), 0, 0
        by_value = any(each.traits.role is Role.GENERATE for each in node.walk())
        cursor.track(lambda counts: log.states(np.minimum(counts, log.last)))
        for block in blocks:
            has_values = by_value and not isinstance(block, Failure)
            digests = running_digests(block.rows() if has_values else block.keys.tolist(), digest)
            at, count, digest = cursor.count - count, count + len(block), digests.item(-1)
            if type(saved) is int and 0 < at <= len(block) and digests.item(at - 1) != saved:
                raise Diverged(self.name)
            if cursor.tracked:
                log.add(len(block), digests)
            yield block
        if type(saved) is int and count < cursor.count:
            raise Diverged(self.name)


def _detached_if_a_sequence(box: list[Any]) -> list[Any]:
    """An iterator's elements are taken one by one, as it yields them."""
    return detach(box) if type(box[0]) in (list, tuple, np.ndarray) else box


def _ending_in_failure(node: Node, run: Run) -> Iterator[Block]:
    """The error that ends an inner stream counts as its last element, in a replay too."""
    try:
        yield from node.stream(run)
    except Exception as error:
        yield Failure(error, counted_keys(0, 1))
