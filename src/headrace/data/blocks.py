"""Blocks: runs of elements, with their keys, that move through the engine together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from headrace.data import trees
from headrace.data.keys import Keys, Positions, describe_key
from headrace.data.trees import Structure
from headrace.support import _native

Column: TypeAlias = "np.ndarray[Any, Any] | list[Any]"
"""One leaf of every element of a block. Element `i` has `column[i]` there."""

MANY_COLUMNS = 32
"""From this many on, it pays to find the columns that are alike and handle them together."""


class Block:
    """A block has one reader. It is given away when yielded, and may then be emptied."""

    __slots__ = ()

    keys: Keys

    def __len__(self) -> int:
        return len(self.keys)

    def rows(self) -> list[Any]:
        """The elements, as a user's function gets them."""
        raise NotImplementedError

    def select(self, which: slice | Positions) -> Block:
        raise NotImplementedError

    def nbytes(self) -> int:
        raise NotImplementedError

    def with_keys(self, keys: Keys) -> Block:
        block: Any = self.opened()
        block.keys = keys
        return cast(Block, block)

    def opened(self) -> Block:
        """This block as `Rows`, `Columns` or `Failure`; one that is in transit gets unpacked."""
        return self

    def split(self, count: int) -> tuple[Block, Block | None]:
        """The first `count` elements, and the rest if there is any."""
        if count >= len(self):
            return self, None
        return self.select(slice(count)), self.select(slice(count, None))


class Rows(Block):
    """Elements as a list of Python values."""

    __slots__ = ("items", "keys")

    def __init__(self, items: list[Any], keys: Keys) -> None:
        self.items = items
        self.keys = keys

    def rows(self) -> list[Any]:
        return self.items

    def select(self, which: slice | Positions) -> Rows:
        if isinstance(which, slice):
            return Rows(self.items[which], self.keys[which])
        return Rows(_native.pick(self.items, which), self.keys[which])

    def nbytes(self) -> int:
        return _native.size_of(self.items)


class Columns(Block):
    """Elements of one structure, held leaf by leaf.

    `borrowed` arrays are views that overlap each other or memory that is not ours, as windows do.
    They are copied when a user gets to see them, which is once, however many stages came between.
    """

    __slots__ = ("borrowed", "columns", "keys", "structure")

    def __init__(
        self, structure: Structure, columns: list[Column], keys: Keys, *, borrowed: bool = False
    ) -> None:
        self.structure = structure
        self.columns = columns
        self.keys = keys
        self.borrowed = borrowed

    @classmethod
    def from_tree(cls, tree: Any, keys: Keys) -> Columns:
        """`tree` has one element's containers, with a `Column` at each leaf."""
        columns, structure = trees.flatten(tree)
        return cls(structure, columns, keys)

    def rows(self) -> list[Any]:
        return _native.assemble(self.structure, self.columns, len(self.keys), self.borrowed)

    def select(self, which: slice | Positions) -> Columns:
        if isinstance(which, slice):
            columns = [column[which] for column in self.columns]
        else:
            columns = [select_column(column, which) for column in self.columns]
        return Columns(self.structure, columns, self.keys[which], borrowed=self.borrowed)

    def nbytes(self) -> int:
        return _native.size_of(self.columns)


class Failure(Block):
    """The place of one element that could not be made, and the reason."""

    __slots__ = ("error", "keys", "kind")

    def __init__(self, error: BaseException, keys: Keys, kind: type | None = None) -> None:
        self.error = error
        self.keys = keys
        self.kind = kind or type(error)  # they differ once an error could not leave its process

    @classmethod
    def at(cls, stage: str, key: int, error: BaseException) -> Failure:
        """A new failure, with the stage and the element noted on its exception."""
        if isinstance(error, StopIteration):  # it would pass for the end of the data
            cause, error = error, RuntimeError("A function raised StopIteration.")
            error.__cause__ = cause
        error.add_note(f"Raised in stage {stage}{describe_key(key)}.")
        return cls(error, np.array([key], np.uint64))

    def rows(self) -> list[Any]:
        raise self.error

    def select(self, which: slice | Positions) -> Failure:
        return self.with_keys(self.keys[which])

    def with_keys(self, keys: Keys) -> Failure:
        return Failure(self.error, keys, self.kind)

    def nbytes(self) -> int:
        return 0


def select_column(column: Column, which: slice | Positions) -> Column:
    if isinstance(which, slice):
        return column[which]
    if isinstance(column, list):
        return _native.pick(column, which)
    picked = _native.gather(column, which)
    picked.flags.writeable = column.flags.writeable
    return picked


def as_rows(block: Block) -> Rows:
    """The block as rows. A `Failure` is its own row, until `separate_failures` takes it out."""
    block = block.opened()
    return Rows([block] if isinstance(block, Failure) else block.rows(), block.keys)


def separate_failures(items: list[Any], keys: Keys) -> Iterator[Block]:
    start = 0
    if Failure in set(map(type, items)):
        for i, item in enumerate(items):
            if isinstance(item, Failure):
                if start < i:
                    yield Rows(items[start:i], keys[start:i])
                yield item.with_keys(keys[i : i + 1])
                start = i + 1
    if start < len(items):
        yield Rows(items[start:], keys[start:]) if start else Rows(items, keys)


def raising(blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks, opened, up to the first failure, which is raised."""
    for block in blocks:
        block = block.opened()
        if isinstance(block, Failure):
            raise block.error
        yield block


def join(blocks: Sequence[Block]) -> Block:
    """One block with the elements of several, which it uses up. None is a `Failure`."""
    if len(blocks) == 1:
        return blocks[0]
    blocks = [block.opened() for block in blocks]
    keys = np.concatenate([block.keys for block in blocks])
    first = blocks[0]
    if isinstance(first, Columns):
        alike = [b for b in blocks if isinstance(b, Columns) and _same_layout(first, b)]
        if len(alike) == len(blocks):
            by_leaf = zip(*(block.columns for block in alike), strict=True)
            columns = [_join_column(parts, first.borrowed) for parts in by_leaf]
            return Columns(first.structure, columns, keys)
    items: list[Any] = []
    for block in blocks:
        rows = block.rows()
        items += rows
        rows.clear()
    return Rows(items, keys)


def _same_layout(a: Columns, b: Columns) -> bool:
    if a.structure != b.structure or a.borrowed != b.borrowed:
        return False
    for x, y in zip(a.columns, b.columns, strict=True):
        if isinstance(x, list) or isinstance(y, list):
            if type(x) is not type(y):
                return False
        elif (
            x.dtype != y.dtype
            or x.shape[1:] != y.shape[1:]
            or (x.flags.writeable != y.flags.writeable and not a.borrowed)
        ):
            return False
    return True


def _join_column(parts: Sequence[Any], borrowed: bool) -> Column:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    joined: np.ndarray[Any, Any] = np.concatenate(parts, dtype=parts[0].dtype)
    joined.flags.writeable = borrowed or parts[0].flags.writeable
    return joined
