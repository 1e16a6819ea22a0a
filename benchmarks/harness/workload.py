"""What a workload declares."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from benchmarks.harness.installs import Install

Contender = TypeVar("Contender")


@dataclass(frozen=True)
class Figures:
    """A trial's figure in the workload's unit, and others by their own units.

    Tables and targets name each of the others "contender (unit)".
    """

    main: float
    others: Mapping[str, float] = field(default_factory=dict)

    def named(self, contender: str) -> dict[str, float]:
        others = {f"{contender} ({unit})": value for unit, value in self.others.items()}
        return {name: float(value) for name, value in ({contender: self.main} | others).items()}


@dataclass(frozen=True)
class Target:
    """Bounds on a contender's figure over the best figure of `against`, or on the figure itself.

    `charted` is the label of its bar in the chart, which is for rates against peers.
    """

    contender: str
    against: tuple[str, ...] = ()
    must: float | None = None
    aim: float | None = None
    charted: str | None = None


@dataclass(frozen=True)
class Workload(Generic[Contender]):
    """One job, the contenders that do it, and Headrace's targets.

    `prepare()` is entered once a run, in the runner. It makes what all contenders share (files,
    a server, a calibration) and gives a small picklable value, the inputs.

    `measure(contender, inputs, seconds)` is called in a new process for each trial. It returns the
    figure or `Figures`, or raises `WrongOutput`. Contenders import their library when called, so
    that no process holds another's.

    `constants` are figures that follow from arithmetic; targets name them as they do contenders.

    `needs` has the peer of each contender that is installed apart. Where that peer is absent, the
    contender is left out, and the report says why.

    `in_turns` lets the contenders of a round take short turns while they are timed. Turn it off
    where time counts while a contender is suspended: a server's wait, a sleep, a set pace.

    `spare_seconds` is how long a trial may take, beyond its timing, before it counts as hung.
    """

    name: str
    summary: str
    unit: str
    contenders: Mapping[str, Contender]
    measure: Callable[[Contender, Any, float], float | Figures]
    targets: Sequence[Target]
    prepare: Callable[[], AbstractContextManager[Any]] = nullcontext
    constants: Mapping[str, float] = field(default_factory=dict)
    needs: Mapping[str, Install] = field(default_factory=dict)
    lower_is_better: bool = False
    in_turns: bool = True
    spare_seconds: float = 60
