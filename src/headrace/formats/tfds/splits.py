"""Split strings, such as "train[:75%]+test", with TFDS's arithmetic."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from headrace.support.arguments import type_name

_TERM = re.compile(r"([\w-]+)(?:\[([^\]]*)\])?")
_BOUND = re.compile(r"(?:(-?[0-9_.]{1,30})(%|shard)?)?")
_FORMS = '"train", "train[10:200]", "train[:75%]", "train[2shard]" or "train+test"'


class Piece(NamedTuple):
    """Consecutive records of one shard."""

    split: str
    shard: int
    first: int
    """How many records of the split come before the shard."""
    start: int
    stop: int


def pieces_of(spec: object, splits: Mapping[str, list[int]], dataset: str) -> list[Piece]:
    """`splits` has the shard lengths of each. An empty shard within the range is a piece too."""
    if not isinstance(spec, str):
        raise TypeError(f"Expected a split such as {_FORMS}, but got {type_name(spec)}.")
    pieces = []
    for term in "".join(spec.split()).split("+"):
        found = _TERM.fullmatch(term)
        if found is None or (found[1] == "all" and found[2] is not None):
            raise _malformed(term)
        for name in splits if found[1] == "all" else [found[1]]:
            if name not in splits:
                known = ", ".join(map(repr, splits)) or "none"
                raise ValueError(f"{dataset} has no split {name!r}. Its splits are: {known}.")
            pieces += _cut(name, splits[name], *_bounds(term, found[2], splits[name], dataset))
    return pieces


def _malformed(term: str) -> ValueError:
    return ValueError(f"Expected a split such as {_FORMS}, but got {term!r}.")


def _bounds(term: str, selector: str | None, lengths: list[int], dataset: str) -> tuple[int, int]:
    total = sum(lengths)
    if selector is None:
        return 0, total
    sides = [found for side in selector.split(":") if (found := _BOUND.fullmatch(side))]
    unit = next((side[2] for side in sides if side[2]), "")
    if len(sides) != selector.count(":") + 1 or len(sides) not in (2, 1 if unit == "shard" else 2):
        raise _malformed(term)
    try:
        numbers = [side[1] and (float if unit == "%" else int)(side[1]) for side in sides]
    except ValueError:
        raise _malformed(term) from None
    most = {"%": 100, "shard": len(lengths), "": total}[unit]
    if any(abs(number or 0) > most for number in numbers) or numbers == [most]:
        raise ValueError(
            f"{term!r} reaches beyond that split of {dataset}, which has {total:,} records in "
            f"{len(lengths):,} shards."
        )
    low, high = numbers if len(numbers) == 2 else (numbers[0], int(numbers[0]) + 1)
    if unit == "shard":  # to TFDS an upper bound of 0 is the end
        start, stop = sum(lengths[: int(low or 0)]), sum(lengths[: int(high or 0) or None])
    else:
        start, stop = _record(low or 0, unit, total), _record(high, unit, total)
    if start > stop:
        raise ValueError(f"{term!r} of {dataset} starts at record {start:,}, but ends at {stop:,}.")
    return start, stop


def _record(bound: float | str | None, unit: str, total: int) -> int:
    if bound is None:
        return total
    number = round(float(bound) * total / 100) if unit == "%" else int(bound)
    return number + total if number < 0 else number


def _cut(split: str, lengths: list[int], start: int, stop: int) -> list[Piece]:
    pieces, first = [], 0
    for shard, length in enumerate(lengths):
        low, high = max(start - first, 0), min(stop - first, length)
        if low < high or (not length and start <= first <= stop):
            pieces.append(Piece(split, shard, first, low, high))
        first += length
    return pieces
