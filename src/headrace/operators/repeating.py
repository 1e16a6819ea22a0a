"""`repeat` and `epoch`: the stages that decide which epoch their input runs at."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from headrace.data.blocks import Block
from headrace.data.keys import Positions, hash_ints
from headrace.graph.access import Split, Splitter, Streaming, splitter_of, state_layers_of
from headrace.graph.context.run import Run
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Succession, SuccessionState
from headrace.graph.state.records import State, as_record, by_column
from headrace.graph.traits import Role, Traits
from headrace.operators.adjacency import Rekeying, in_runs
from headrace.operators.combining import read_routed
from headrace.support.arguments import whole_number
from headrace.support.errors import PipelineError
from headrace.support.tags import IN_MEMORY, STAGE, tagged

MOST_EMPTY_EPOCHS = 100


@tagged("operators.repeating.Epoch", f"{STAGE} _epoch {IN_MEMORY}")
class Epoch(Streaming):
    traits = Traits(one_to_one=True, only_chooses=True, order_free=True, keeps_length=True)

    def __init__(self, parent: Node, epoch: int) -> None:
        super().__init__("epoch", parent)
        self._epoch = whole_number(epoch, "the epoch", 0)
        self.traits = self.traits._replace(pinned_epoch=self._epoch)
        self.output = self.output._replace(epoch_dependent=None)

    def with_pieces_permuted(self, permute: Any) -> Node:
        return self  # the permutation would be pinned with the rest

    def arguments(self) -> dict[str, Any]:
        return {"k": self._epoch}

    @property
    def state_layers(self) -> int:
        return state_layers_of(self.parent)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self.parent.stream(run.at_epoch(self._epoch), cursor)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.parent.read(positions, run.at_epoch(self._epoch))

    def splitter(self) -> Splitter | None:
        return splitter_of(self.parent)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self.parent.read_split(split, run.at_epoch(self._epoch), cursor)


@tagged("operators.repeating.Repeat", f"{STAGE} _times {IN_MEMORY} _in_runs")
class Repeat(Rekeying, Streaming):
    traits = Traits(Role.REPEAT, only_chooses=True, order_free=True, keeps_length=True)

    def __init__(self, parent: Node, times: int | None) -> None:
        super().__init__("repeat", parent)
        self._times = None if times is None else whole_number(times, "repeat's epochs", 0)
        if times == 1:
            self.traits = self.traits._replace(role=Role.OTHER)
        endless = times is None or (parent.output.endless and times > 0)
        self.output = self.output._replace(repeats=self.output.repeats + 1, endless=endless)

    def demand(self, count: int) -> int:
        return count

    def length(self) -> int:
        return min(
            ENDLESS, self.parent.length() * (ENDLESS if self._times is None else self._times)
        )

    def arguments(self) -> dict[str, Any]:
        return {"epochs": self._times}

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        saved = as_record(SuccessionState, cursor.state)
        if cursor.count and cursor.state is None:
            turn = (cursor.count - 1) // self.parent.length()
            saved = SuccessionState(turn, turn * self.parent.length())
        turns = Succession(cursor, saved)
        last_with_data = saved.part if cursor.count else -1
        for turn in range(saved.part, ENDLESS if self._times is None else self._times):
            blocks = turns.stream(turn, partial(self.parent.stream, self._run_of(turn, run)))
            for block in self._in_turn(turn, blocks):
                last_with_data = turn
                yield block
            if self._times is not None or last_with_data == turn:
                continue
            # Chance may empty one epoch, but going on for ever would be a hang.
            if last_with_data < 0 and (
                turn == MOST_EMPTY_EPOCHS or not self.output.epoch_dependent
            ):
                return
            if turn - last_with_data > MOST_EMPTY_EPOCHS:
                raise PipelineError(
                    f"repeat expected more data, but {self.parent.name} gave none in "
                    f"{MOST_EMPTY_EPOCHS} epochs in a row. If a function returns an iterator, "
                    "it must make a new one at each call."
                )

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        def read_turn(turn: int, within: Positions) -> Iterator[Block]:
            return self._in_turn(turn, self.parent.read(within, self._run_of(turn, run)))

        return read_routed(*divmod(positions, self.parent.length()), read_turn, run)

    def splitter(self) -> Splitter | None:
        inner = self.parent.splitter() if self.output.indexed and self.sequential else None
        return super().splitter() if inner is None else _RepeatSplitter(inner, self._times)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if isinstance(split, range):
            return super().read_split(split, run)
        turn, inner = split
        return self._in_turn(turn, self.parent.read_split(inner, self._run_of(turn, run)))

    def with_keys_in_runs(self) -> Node:
        return self._keeping_runs(in_runs(self.parent))

    def _run_of(self, turn: int, run: Run) -> Run:
        # No pass gets through ENDLESS turns, so endless ones never meet each other's epochs.
        per_pass = ENDLESS if self._times is None else self._times
        return run.at_epoch(run.epoch * per_pass + turn)

    def _in_turn(self, turn: int, blocks: Iterator[Block]) -> Iterator[Block]:
        """New keys, so that stages downstream draw other numbers for each repetition."""
        if not turn:
            return blocks
        part = hash_ints(turn, self.output.repeats)
        return (block.with_keys(self._of_part(block.keys, part)) for block in blocks)


class _RepeatSplitter:
    def __init__(self, inner: Splitter, times: int | None) -> None:
        self._fresh = inner
        self._times = ENDLESS if times is None else times
        self._begin(0, 0)

    def _begin(self, turn: int, count: int) -> None:
        self._turn, self._current = turn, copy.deepcopy(self._fresh)
        self._start = self._count = count

    def seek(self, count: int, state: State) -> None:
        if state is not None:
            saved = as_record(SuccessionState, state)
            self._begin(saved.part, saved.start)
            self._current.seek(count - saved.start, saved.part_state)
            self._count = count
        while self._count < count and self.take(count - self._count):
            if self._turn:  # now the length of a turn is known
                turn, within = divmod(count, self._start // self._turn)
                self.seek(count, SuccessionState(turn, count - within))

    def take(self, count: int) -> Split | None:
        split = self._current.take(count) if self._turn < self._times else None
        if split is None and self._turn + 1 < self._times:
            self._begin(self._turn + 1, self._count)
            split = self._current.take(count)
        if split is None:
            return None
        self._count += split.length
        state = by_column(
            SuccessionState, part=self._turn, start=self._start, part_state=split.state
        )
        return Split((self._turn, split.contents), split.length, state)
