"""Refuses to slide a window over files that are sorted as text, where `day_10` precedes `day_2`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from headrace.graph.interfaces import ReadsFiles
from headrace.graph.node import Node
from headrace.graph.prepass import origins_of
from headrace.support.errors import PipelineError

_NUMBER = re.compile(r"([0-9]+)")

_CHOOSE_THE_ORDER = "shuffle", "split", "indices"
"""After these stages, the order of the files says nothing of that of the elements."""


def refuse_unpadded_numbers(node: Node) -> None:
    for paths in _paths_upstream(node):
        for series in _numbered_alike(list(map(str, paths))):
            if series == sorted(series) and series != sorted(series, key=_numbers):
                raise _jump(series)


def _paths_upstream(node: Node) -> Iterator[Sequence[object]]:
    if isinstance(node, ReadsFiles) and (paths := node.file_paths()):
        yield paths
    elif node.name not in _CHOOSE_THE_ORDER:
        for parent in origins_of(node):
            yield from _paths_upstream(parent)


def _numbered_alike(paths: list[str]) -> list[list[str]]:
    """The groups of paths that differ only in their numbers, unless those are all padded."""
    groups = defaultdict[tuple[str, ...], list[str]](list)
    for path in paths if len(set(map(len, paths))) > 1 else ():
        groups[tuple(_NUMBER.split(path)[::2])].append(path)
    return list(groups.values())


def _numbers(path: str) -> list[int]:
    return list(map(int, _NUMBER.findall(path)))


def _jump(series: list[str]) -> PipelineError:
    early, late = next((a, b) for a, b in pairwise(series) if _numbers(a) > _numbers(b))
    return PipelineError(
        f"window expected files in the order of their numbers, but they are sorted as text, so "
        f"{early} comes before {late} and windows would jump. {_in_order(series)} If the files "
        "are unrelated, give window a key= that tells them apart."
    )


def _in_order(series: list[str]) -> str:
    parts = list(zip(*map(_NUMBER.split, series), strict=True))
    varying = [i for i, part in enumerate(parts) if len(set(part)) > 1]
    if len(varying) == 1:
        numbers = sorted(parts[varying[0]], key=int)
        if numbers == [str(int(numbers[0]) + i) for i in range(len(numbers))]:
            braces = f"{{{numbers[0]}..{numbers[-1]}}}"
            pattern = "".join(braces if i in varying else part[0] for i, part in enumerate(parts))
            return f"Give them as the brace range {pattern!r}."
    return (
        "Give a list in order, as from sorted(paths, key=lambda path: [int(n) for n in "
        "re.findall('[0-9]+', path)]), or for a full run of numbers a brace range such as {1..12}."
    )
