"""What a loader needs of the executor that runs its pipeline."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from headrace.graph.node import Node
from headrace.protocol.messages import Delivery, Request
from headrace.protocol.packed_blocks import Codec
from headrace.protocol.reports import Report
from headrace.support.errors import PipelineError

Tick = Callable[[], None]
"""It is called now and then during a wait."""

TICK_SECONDS = 0.1

INTERRUPTED = PipelineError(
    "This iterator was interrupted while it received elements, and may have lost some. To go on "
    "from here, call loader.load_state_dict(loader.state_dict()) and iterate the loader anew."
)


class Assignment(NamedTuple):
    """Where a stage runs."""

    segment: int
    most: int
    """How many workers can run it at once."""

    in_pool: bool


class Executor(Protocol):
    codec: Codec

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        """Makes `node` what later jobs read. Its pre-passes are done."""

    def refresh(self, *, is_under_way: bool) -> bool:
        """Gives the workers what has changed in the user's program. If anything has, that ends
        the job, and the answer is true. A job that `is_under_way` is not ended for a change that
        the pipeline is not known to depend on."""

    def request(self, message: Request) -> None: ...

    def poll(self) -> Delivery | None:
        """The next delivery, if it is here."""

    def wait(self, tick: Tick | None) -> None:
        """Returns when `poll` may have more. Nothing is lost if this is interrupted."""

    def restart(self) -> None:
        """After a `Lost`: new processes and memory, with the pipeline that was loaded last."""

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        """If a serial stage holds the coordinator up for `patience` seconds, the last report."""

    def stacks(self) -> str: ...

    def close(self) -> None: ...


def closed_early() -> PipelineError:
    return PipelineError("This iterator's loader was closed before the data ended.")
