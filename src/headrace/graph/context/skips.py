"""Which elements `skip_errors` has dropped, for a resume that reads them again.

A stage that holds elements, such as a buffered shuffle, resumes from before the oldest. An element
that failed the first time may work now, and would shift all that follow it. So the loader remembers
it, and it is dropped again. A state cannot hold this, as it tells only what came before it.
"""

import json
import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Skip(NamedTuple):
    stage: int
    epoch: int
    position: int
    """In the stage's input."""

    key: int


class Skips:
    """Those of one job. `stages` are the numbers of the stages whose input may be read again."""

    def __init__(self, stages: Iterable[int] = (), known: Iterable[Skip] = ()) -> None:
        self.stages = frozenset(stages)
        self.known = sorted(known)
        self.new: deque[Skip] = deque()

    def take_new(self) -> tuple[Skip, ...]:
        return tuple([self.new.popleft() for _ in range(len(self.new))])


def label(stage: int, epoch: int) -> str:
    """In the stage's state it follows the input's count, so that `still_ahead` can find that."""
    return f"skips {stage} {epoch}"


def is_label(value: object) -> bool:
    return type(value) is str and value.startswith("skips ")


_LABELLED_COUNT = re.compile(r'(\d+),"skips (\d+) (\d+)"')


def still_ahead(skips: Iterable[Skip], state: str) -> list[Skip]:
    """Those that a resume from `state`, as JSON, may come to."""
    found = [
        (int(stage), int(epoch), int(at)) for at, stage, epoch in _LABELLED_COUNT.findall(state)
    ]
    starts = {stage: (epoch, at) for stage, epoch, at in sorted(found, reverse=True)}
    return sorted({s for s in skips if (s.epoch, s.position) >= starts.get(s.stage, (0, 0))})


def as_text(skips: list[Skip]) -> str:
    return json.dumps(skips, separators=(",", ":")) if skips else ""


def parse(text: str) -> tuple[Skip, ...]:
    return tuple(Skip(*each) for each in json.loads(text or "[]"))
