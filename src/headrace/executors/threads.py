"""Thread mode: the coordinator and the workers run in the trainer's own process."""

import threading
from collections import deque
from typing import Any

from headrace.executors import stacks
from headrace.executors.coordination.coordinator import Coordinator
from headrace.executors.coordination.links import ThreadLink, WorkerLink
from headrace.executors.packing.local import LocalCodec
from headrace.graph.context.scope import Scope
from headrace.graph.node import Node
from headrace.protocol.executor import TICK_SECONDS, Assignment, Tick, closed_early
from headrace.protocol.messages import Delivery, Ready, Request, Settings
from headrace.protocol.packed_blocks import Codec
from headrace.protocol.reports import Ask, Report
from headrace.scheduler.planning.planner import make_plan

# A thread cannot be interrupted. One that is stuck for longer is left to end by itself.
THREAD_CLOSING_SECONDS = 1.0


class ThreadExecutor:
    def __init__(self, settings: Settings) -> None:
        self.codec: Codec = LocalCodec()
        self._deliveries: deque[Delivery] = deque()
        self._arrived = threading.Event()
        self._programs: list[Node] = []
        self._closed = False
        self._coordinator = Coordinator(settings, self.codec, self._spawn, self._deliver)

    def _spawn(self, index: int) -> WorkerLink:
        on_message = self._coordinator.on_message
        link = ThreadLink(index, Scope(index), self.codec, on_message, owns_scope=True)
        link.worker.programs = lambda: self._programs
        link.worker.call_soon(lambda: on_message(link, Ready()))
        return link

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
