"""The node that gives the episodes of some files, and the options that its readers share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from headrace.data.blocks import Block, raising
from headrace.data.keys import Array, Positions
from headrace.episodes.arrays import columns
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.arrays.layouts import Options
from headrace.episodes.arrays.tables import StepTable
from headrace.episodes.columns import Column, Joined, Selected
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import Names, schema_of
from headrace.episodes.meta import LazyMeta
from headrace.formats.pieces import EachFile, OneAtATime
from headrace.graph.context.run import Run
from headrace.graph.prepass import NeedsPrePass, PrePass
from headrace.graph.traits import Traits
from headrace.support.arguments import type_name, whole_number

FileT = TypeVar("FileT")


def checked_options(
    split: object,
    max_steps: object,
    groups: object,
    ends: object,
    final_step: object,
    bgr: object,
) -> dict[str, Any]:
    """The arguments of `Options` that were given. States and caches know only these."""
    if not isinstance(split, str | None):
        raise TypeError(
            f'Expected a name such as "train" as the split, but got {type_name(split)}.'
        )
    if max_steps is not None:
        max_steps = whole_number(max_steps, "max_steps", 1)
    if not isinstance(groups, str | None):
        raise TypeError(
            f'Expected a pattern such as "run_*" as groups, but got {type_name(groups)}.'
        )
    if ends is not None:
        names: Any = ends if isinstance(ends, list | tuple) else [ends]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f'Expected the name of an array, such as "dones", or a list of names as ends, but '
                f"got {ends!r:.60}."
            )
        ends = [name.strip("/") for name in names]
    if groups is not None and ends is not None:
        raise ValueError("`groups` and `ends` each say where the episodes are. Give one of them.")
    flag(final_step, "final_step")
    flag(bgr is not None and bgr, "bgr")
    given = Options(split, max_steps, groups, ends, final_step, bgr)._asdict()  # type: ignore[arg-type]
    return {name: value for name, value in given.items() if value is not getattr(Options(), name)}


def flag(value: object, name: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"Expected True or False as {name}, but got {type_name(value)}.")


class _TableIndex(NamedTuple):
    tables: list[tuple[Any, StepTable]]
    """Each with its file."""

    firsts: Positions
    """The position of each table's first episode, and then the number of episodes."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> _TableIndex:
        files = [row for block in raising(blocks) for row in block.rows()]
        tables = [(file, table) for file, found in files for table in found]
        return cls(tables, np.cumsum([0, *(len(table.bounds) - 1 for _, table in tables)]))


class ArrayEpisodes(NeedsPrePass, OneAtATime, Generic[FileT]):
    """`survey` gives, for the number of a file, the file and its tables."""

    traits = Traits(in_memory=True)
    prepass: PrePass[_TableIndex]

    def __init__(
        self,
        name: str,
        title: str,
        count: int,
        survey: Callable[[int], tuple[FileT, list[StepTable]]],
        arguments: dict[str, Any],
    ) -> None:
        super().__init__(name)
        self.prepass = PrePass(title, EachFile(name, count, survey), _TableIndex.build)
        self._arguments = arguments

    def locate(
        self, file: FileT, table: StepTable, episode: str | int | None, start: int, length: int
    ) -> tuple[Sequence[columns.ArrayRows], LazyMeta]:
        """The rows of each field, which are one more for those in `table.longer`; and `meta`."""
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        return self._arguments

    def length(self) -> int:
        return int(self.prepass.result().firsts[-1])

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        self.prepass.result()  # its errors are not those of one element
        return super().read(positions, run)

    def element_at(self, position: int) -> Episode:
        tables, firsts = self.prepass.result()
        which = int(firsts.searchsorted(position, "right")) - 1
        (file, table), number = tables[which], position - firsts.item(which)
        start, stop = table.bounds[number : number + 2].tolist()
        name, length = number if table.is_flat else table.name, stop - start
        rows, meta = self.locate(file, table, name, start, length)
        made: dict[Names, Column] = {
            field.names: columns.column(each, field)
            for each, field in zip(rows, table.fields, strict=True)
        }
        if self._arguments.get("final_step"):
            made, length = _with_final_step(made, table, length), length + 1
        elif table.longer:
            made = _as_transitions(made, table, length)
        schema = schema_of(tuple(made))
        return assembled(schema, [made[names] for names in schema.names], length, meta)


def _as_transitions(
    made: dict[Names, Column], table: StepTable, length: int
) -> dict[Names, Column]:
    """A step for each action. What follows it is under `next_`, as robomimic and D4RL store it."""
    result = dict(made)
    for names in filter(table.longer.__contains__, made):
        result[names] = Selected(made[names], range(length))
        result.setdefault(
            (f"next_{names[0]}", *names[1:]), Selected(made[names], range(1, length + 1))
        )
    return result


def _with_final_step(
    made: dict[Names, Column], table: StepTable, length: int
) -> dict[Names, Column]:
    """A step for each observation, as in RLDS. The last has zeros for its action and reward."""
    result = dict(made)
    for field in table.fields:
        if field.names not in table.longer:
            result[field.names] = Joined([made[field.names], _filler(field)], field.layout)
    steps = np.arange(length + 1)
    result.setdefault(("is_first",), steps == 0)
    result.setdefault(("is_last",), steps == length)
    return result


def _filler(field: ArrayField) -> Array:
    layout: Any = field.layout
    filler = np.zeros((1, *layout.shape), layout.dtype)
    if field.kind in ("text", "ragged"):
        filler.fill("" if field.kind == "text" else np.empty(0))
    return filler
