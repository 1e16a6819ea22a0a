"""The death of a process, as the loader hears of it, and how the lost work is to be redone."""

from typing import NamedTuple

from headrace.support.errors import Breakdown

# Each death narrows the range that may hold the element to blame by this factor.
NARROWING = 64


class BisectRange(NamedTuple):
    """Between two counts, work is done `most` elements at a time, to find one that kills."""

    start: int
    stop: int
    most: int

    def singles_out(self, count: int) -> bool:
        return self.most == 1 and self.start <= count < self.stop

    def limit(self, count: int, size: int) -> int:
        if count >= self.stop:
            return size
        return min(size, self.most if count >= self.start else self.start - count)


BisectRanges = dict[tuple[int, int | None], BisectRange]
"""By segment and None, for its inputs; by segment and input, for what that input expands into."""


class Lost(Breakdown):
    """Without `bisect_ranges`, it is the coordinator that has died."""

    def __init__(self, who: str, how: str, where: str, bisect_ranges: BisectRanges | None) -> None:
        super().__init__(who, how, where, bisect_ranges)
        self.who, self.how, self.where, self.bisect_ranges = who, how, where, bisect_ranges

    def __str__(self) -> str:
        return f"{self.who} {self.how} {self.where}"
