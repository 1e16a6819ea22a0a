"""The measurements that a verdict and its advice go by."""

from typing import NamedTuple

from headrace.graph.context.pacing import Pace
from headrace.graph.context.tally import Waited
from headrace.graph.node import Node
from headrace.protocol.executor import Assignment
from headrace.support.wording import printable


class Work(NamedTuple):
    node: Node
    assignment: Assignment
    elements_in: int
    elements_out: int
    seconds: float
    blocked: float
    """The part of `seconds` that was spent off the processor."""

    width: int
    """How many workers or calls do this stage's work at once."""

    once: float
    """The share of `seconds` that went into a pre-pass."""

    @property
    def label(self) -> str:
        return printable(self.node.name, 50)

    @property
    def seconds_each(self) -> float:
        """For each element in or out, whichever there are more of."""
        return self.seconds / max(1, self.elements_in, self.elements_out)


class PixelWork(NamedTuple):
    """The seconds within all stages that went into decoding images, decoding video, and scaling."""

    images: float = 0.0
    video: float = 0.0
    scaling: float = 0.0


class Facts(NamedTuple):
    stages: list[Work]
    mode: str
    workers: int
    workers_are_fixed: bool
    cores: int
    available_memory: int
    element_bytes: float
    buffer_elements: int
    """The most that the buffer has held."""

    taken: int
    consumer_seconds: float
    """Outside the loader."""

    opening_seconds: float
    """Waited for pre-passes and each epoch's first element, once the workers were there."""

    first_seconds: float
    """The part of `opening_seconds` that was for the first element of the first epoch."""

    turnover_seconds: float
    """The part that was for the first elements of later epochs."""

    unpacking_seconds: float
    """The part of `consumer_seconds` that went into making the elements that came."""

    is_full: bool
    stall_seconds: float
    stalls: list[tuple[float, float]]
    pixels: PixelWork = PixelWork()
    preparing_seconds: float = 0.0
    """The part of `opening_seconds` that was for pre-passes."""

    waits: tuple[tuple[Pace, Waited], ...] = ()
    """For a `rate` or a server. They are no part of any stage's seconds."""

    @property
    def wait_share(self) -> float:
        return self._share(self.first_seconds + self.recurring_seconds)

    @property
    def recurring_seconds(self) -> float:
        """The waits that a longer run would have more of."""
        return self.stall_seconds + self.turnover_seconds

    @property
    def recurring_share(self) -> float:
        return self._share(self.recurring_seconds)

    def _share(self, waited: float) -> float:
        return waited / max(1e-9, waited + self.consumer_seconds)
