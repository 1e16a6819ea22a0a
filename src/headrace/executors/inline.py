"""The executor for `workers=0`, which runs the pipeline in the consumer while that waits."""

from collections.abc import Iterator

from headrace.data.blocks import Block, Failure
from headrace.data.keys import counted_keys
from headrace.executors.packing.local import LocalCodec
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Replay, Scope, close_iterator
from headrace.graph.context.tally import combined
from headrace.graph.node import Node
from headrace.graph.state.cursor import Cursor
from headrace.protocol.executor import INTERRUPTED, Assignment, Tick
from headrace.protocol.messages import Begin, Delivery, Request
from headrace.protocol.packed_blocks import DATA, FAILURE, Codec, PackedBlock, is_for_the_consumer
from headrace.protocol.reports import Report, summed
from headrace.worker.metering import metered

_LOST_TO_AN_INTERRUPT = PackedBlock(1, 0, FAILURE, Failure(INTERRUPTED, counted_keys(0, 1)))


class InlineExecutor:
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
            self._job, self._epoch = message.job, message.epoch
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
        packed = None
        if block is not None:
            packed = self.codec.pack(block, final=is_for_the_consumer(block, self._epoch))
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
        totals = combined([scope.tally.totals()])
        return Report(skipped=scope.skipped, replay=replay, meter=meter, totals=totals)

    def stacks(self) -> str:
        return ""

    def close(self) -> None:
        with self._scope:
            close_iterator(self._blocks)
