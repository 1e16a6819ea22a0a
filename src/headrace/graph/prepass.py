"""Results that take a whole pass over some data: a file index, a cache."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, TypeVar

from headrace.data.blocks import Block
from headrace.graph.access import is_read_by_position
from headrace.graph.context.run import PREPASS_EPOCH, Run
from headrace.graph.context.scope import Scope
from headrace.graph.node import Node
from headrace.graph.traits import Role
from headrace.support.errors import PipelineError
from headrace.support.progress import Progress
from headrace.support.tags import tagged

T = TypeVar("T")


@tagged("core.passes.HiddenPass")
class PrePass(Generic[T]):
    """`build` applied to all blocks of `node`, at first need and once.

    A loader runs `node` on its workers and calls `complete` before it sends them the pipeline, so
    they get the result and never the work. Large arrays in the result are shared, not copied.
    """

    def __init__(self, title: str, node: Node, build: Callable[[Iterator[Block]], T]) -> None:
        self.title = title
        self.origin: Node | None = node
        """`node`, still known once the pass is made. Workers have no need of it then."""

        self._work: tuple[Node, Callable[[Iterator[Block]], T]] | None = (node, build)
        self._rework = self._work
        self._result: T
        self._lock = threading.Lock()

    @property
    def node(self) -> Node | None:
        """What is still to be read; None once the result is there."""
        work = self._work
        return work[0] if work else None

    @property
    def total(self) -> int | None:
        """How many elements are still to be read, if that is known."""
        node = self._work and self._work[0]
        return node.length() if node is not None and is_read_by_position(node) else None

    def result(self) -> T:
        node = self.node
        if node is not None:
            with Scope() as scope:
                self.complete(scope.entering(node.stream(Run(scope, PREPASS_EPOCH))))
        return self._result

    def complete(self, blocks: Iterator[Block]) -> None:
        with self._lock:
            if self._work is None:
                return
            _, build = self._work
            with contextlib.closing(_counted(blocks, Progress(self.title, self.total))) as counted:
                self._result = build(counted)
            self._work = None

    def forget(self) -> None:
        """Has it made again at the next need."""
        with self._lock:
            self._work = self._rework

    def made_from(self) -> object:
        return self._result if self.origin is None else self.origin

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_lock"}
        return state if self._work else state | {"origin": None, "_rework": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def _counted(blocks: Iterator[Block], progress: Progress) -> Generator[Block, None, None]:
    """The bar ends with the blocks, since a build may go on with one of its own."""
    done = 0
    with progress:
        for block in blocks:
            done += len(block)
            progress.show(done)
            yield block.opened()


class NeedsPrePass(Node):
    prepass: PrePass[Any]
    """It is needed always, or if the node is `sequential` only for random access."""


def prepass_of(node: Node) -> PrePass[Any] | None:
    return node.prepass if isinstance(node, NeedsPrePass) else None


def has_prepass(node: Node) -> bool:
    """Here or upstream. If not, `length` reads nothing, and a stage can check it at once."""
    return isinstance(node, NeedsPrePass) or any(map(has_prepass, node.inputs))


def origins_of(node: Node) -> Sequence[Node]:
    """Its inputs, or for a cache the pipeline that fills it."""
    if node.traits.role is Role.CACHE and (prepass := prepass_of(node)) and prepass.origin:
        return [prepass.origin]
    return node.inputs


def refuse_epoch_dependent(node: Node, what: str) -> None:
    if stage := node.output.epoch_dependent:
        raise PipelineError(
            f"{what} is computed once, but {stage} before it differs in each epoch. "
            f"Move that stage after {what}, or keep one epoch's draws: put .epoch(0) before {what}."
        )
