"""Takes the chosen episodes through the workers of a loader."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import headrace as hr
from headrace.cli.checking.examining import Examined, examine, sample_motions
from headrace.cli.checking.findings import Finding, Kind, Place
from headrace.cli.checking.idling import SAMPLED_EPISODES, stillness_of
from headrace.cli.checking.parts import Part
from headrace.support.progress import Progress

T = TypeVar("T")


class _Episodes:
    """The chosen episodes of all parts, numbered end to end."""

    def __init__(self, parts: list[Part], chosen: list[Sequence[int]]) -> None:
        self._parts, self._chosen = parts, chosen
        self.firsts = [0, *itertools.accumulate(map(len, chosen))]

    def call(self, fn: Callable[[Part, int], T], number: int) -> T:
        which = bisect.bisect_right(self.firsts, number) - 1
        return fn(self._parts[which], self._chosen[which][number - self.firsts[which]])


def examined(
    parts: list[Part], chosen: list[Sequence[int]], workers: int | None
) -> Iterator[Examined]:
    episodes = _Episodes(parts, chosen)
    numbers = range(episodes.firsts[-1])
    sample = numbers[:: -(-len(numbers) // SAMPLED_EPISODES) or 1]
    motions = in_parallel(
        "Measuring motion", functools.partial(episodes.call, sample_motions), sample, workers
    )
    stillness = stillness_of(each for each in motions if each is not None)
    examiner = functools.partial(episodes.call, functools.partial(examine, stillness=stillness))
    for number, result in enumerate(in_parallel("Checking episodes", examiner, numbers, workers)):
        yield result or episodes.call(_crashed, number)


def in_parallel(
    title: str, fn: Callable[[int], T], numbers: range, workers: int | None
) -> Iterator[T | None]:
    """`fn` of each number, in order; or None for one that kills its worker, as a decoder may."""
    done = 0
    with Progress(title, len(numbers)) as progress:
        while done < len(numbers):
            try:
                with hr.source(numbers[done:]).map(fn).prefetch(workers=workers) as loader:
                    for result in loader:
                        progress.show(done := done + 1, f"{done:,} of {len(numbers):,}")
                        yield result
            except hr.WorkerDied:
                done += 1
                yield None


def _crashed(part: Part, index: int) -> Examined:
    problem = "The process that read it died, by a crash of a decoder or for lack of memory."
    place = Place(part.split, part.first + index)
    return Examined(place, findings=[Finding(Kind.UNREADABLE, problem)])
