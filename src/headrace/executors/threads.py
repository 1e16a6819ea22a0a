"""What a loader needs of an executor, and the two that stay in its process: inline and threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from headrace import _native
from headrace.api.loading.receiver import INTERRUPTED, TICK_SECONDS, Tick, closed_early
from headrace.data import trees
from headrace.data.blocks import Block, Failure, Rows
from headrace.data.keys import counted_keys
from headrace.executors import stacks
from headrace.executors.coordinator import Coordinator
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Replay, Scope, close_iterator
from headrace.graph.node import Node
from headrace.graph.state.cursor import Cursor
from headrace.protocol.messages import (
    DATA,
    FAILURE,
    Ask,
    Begin,
    Codec,
    Delivery,
    PackedBlock,
    Report,
    Request,
    Settings,
)
from headrace.scheduler.planning.planner import Assignment, make_plan
from headrace.scheduler.pool import Handle, ThreadHandle
from headrace.worker.metering import metered, summed

# A thread cannot be interrupted. One that is stuck for longer is left to end by itself.
THREAD_CLOSING_SECONDS = 1.0

_LOST_TO_AN_INTERRUPT = PackedBlock(1, 0, FAILURE, Failure(INTERRUPTED, counted_keys(0, 1)))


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


class LocalCodec:
    """Within a process a block is its own packed form. Only the consumer's elements are copied, and
    only where something else can still reach them."""

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        if isinstance(block, Failure):
            return PackedBlock(1, 0, FAILURE, block)
        if final:
            rows = block.rows()
            _native.own(rows, trees.copy_other)
            block = Rows(rows, block.keys)
        return PackedBlock(len(block), block.nbytes(), DATA, block)

    def receive(self, packed: PackedBlock) -> Block:
        block: Block = packed.contents
        return block

    def deliver(self, packed: PackedBlock) -> list[Any]:
        return self.receive(packed).rows()

    def prepare_thread(self) -> None:
        pass


class InlineExecutor:
    """Runs the pipeline in `wait`, so nothing is made ahead."""

    def __init__(self, before: Report | None = None) -> None:
        self._meter_before = before.meter if before else b""
        self.codec: Codec = LocalCodec()
        self._scope = Scope()
        self._blocks: Iterator[Block] = iter(())
        self._delivery: Delivery | None = None

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        self._node = metered(node)
        return {}

    def refresh(self, *, is_under_way: bool) -> bool:
        return False

    def request(self, message: Request) -> None:
        if isinstance(message, Begin):
            close_iterator(self._blocks)
            self._job = message.job
            self._count = message.taken
            self._cursor = Cursor(message.taken, message.state, tracked=True)
            self._blocks = self._scope.entering(self._stream(message.epoch))
            self._scope.replay, self._scope.skips = Replay(), message.skips
            self._delivery = None

    def _stream(self, epoch: int) -> Iterator[Block]:
        yield from self._node.stream(Run(self._scope, epoch), self._cursor)

    def poll(self) -> Delivery | None:
        delivery, self._delivery = self._delivery, None
        return delivery

    def wait(self, tick: Tick | None) -> None:
        self._scope.replay.watcher = tick
        # It stays if a Ctrl-C comes after the block has left the pipeline.
        self._delivery = Delivery(self._job, _LOST_TO_AN_INTERRUPT)
        try:
            block = next(self._blocks, None)
        except BaseException as error:  # Ctrl-C too has ended the generators that it went through
            block = Failure(error, counted_keys(0, 1))
        packed = None if block is None else self.codec.pack(block, final=True)
        if packed is not None and packed.kind == DATA:
            packed = PackedBlock(*packed[:4], self._cursor.states_after(self._count, packed.length))
            self._count += packed.length
        self._delivery = Delivery(self._job, packed, skips=self._scope.skips.take_new())

    def restart(self) -> None:
        """Nothing can be lost here."""

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        scope = self._scope
        replay = scope.replay.done, scope.replay.total
        meter = summed([self._meter_before, scope.meter.table()])
        return Report(skipped=scope.skipped, replay=replay, meter=meter)

    def stacks(self) -> str:
        return ""

    def close(self) -> None:
        with self._scope:
            close_iterator(self._blocks)


class ThreadExecutor:
    def __init__(self, settings: Settings) -> None:
        self.codec: Codec = LocalCodec()
        self._deliveries: deque[Delivery] = deque()
        self._arrived = threading.Event()
        self._programs: list[Node] = []
        self._closed = False
        self._coordinator = Coordinator(settings, self.codec, self._spawn, self._deliver)

    def _spawn(self, index: int) -> Handle:
        on_message = self._coordinator.on_message
        handle = ThreadHandle(index, Scope(index), self.codec, on_message, owns_scope=True)
        handle.worker.programs = lambda: self._programs
        return handle

    def _deliver(self, delivery: Any) -> None:
        self._deliveries.append(delivery)
        self._arrived.set()

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        plan = make_plan(node, self._coordinator.settings.most_workers, ordered=ordered)
        self._coordinator.load(lambda: plan)
        self._programs = plan.programs
        return plan.assignments

    def refresh(self, *, is_under_way: bool) -> bool:
        return False

    def request(self, message: Request) -> None:
        self._coordinator.on_request(message)

    def poll(self) -> Delivery | None:
        self._arrived.clear()
        if self._closed:
            raise closed_early()
        return self._deliveries.popleft() if self._deliveries else None

    def wait(self, tick: Tick | None) -> None:
        while not self._arrived.wait(tick and TICK_SECONDS) and tick:
            tick()

    def restart(self) -> None:
        """A thread cannot die alone."""

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        return self._coordinator.report(Ask(0, filling, history))

    def stacks(self) -> str:
        return stacks.of_threads(self._coordinator.threads())

    def close(self) -> None:
        self._closed = True
        self._coordinator.close(THREAD_CLOSING_SECONDS)
        self._deliveries.clear()
        self._arrived.set()
