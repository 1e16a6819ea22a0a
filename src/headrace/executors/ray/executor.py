"""The trainer's end of Ray mode. It starts no thread, and keeps one call for deliveries open.

It waits on futures, since `ray.wait` and `ray.get` garble what a signal handler raises in them.
"""

import atexit
import contextlib
import os
from collections import deque
from concurrent import futures
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.executors.program.modules import logs
from headrace.executors.ray import shipping
from headrace.executors.ray.codec import StoreCodec, cargo_of, sealed, unseal
from headrace.executors.ray.coordinating import CLOSING_SECONDS, STACKS_SECONDS, CoordinatorActor
from headrace.executors.ray.shipping import runtime_environment
from headrace.executors.ray.words import in_rays_words
from headrace.executors.ray.working import GROUPS
from headrace.executors.remote import RemoteExecutor
from headrace.executors.stacks import of_processes
from headrace.graph.context import shared
from headrace.protocol.executor import TICK_SECONDS, Tick, closed_early
from headrace.protocol.losses import Lost
from headrace.protocol.messages import Begin, Delivery, Logged, Request, Settings
from headrace.protocol.packed_blocks import Codec
from headrace.protocol.reports import Ask, Report
from headrace.support.errors import PipelineError

_Actor: Any = ray.remote(num_cpus=0, concurrency_groups=GROUPS, enable_task_events=False)(  # type: ignore[call-overload]
    CoordinatorActor
)


class RayExecutor(RemoteExecutor):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, on_other_machines=True)
        self.codec: Codec = StoreCodec(puts=False)
        self._surroundings = shipping.Surroundings.of_this_process()
        self._owner = os.getpid()
        self._connection = _connection()
        self._loaded: shipping.StoredLoad | None = None
        self._values: dict[bytes, list[Any]] = {}
        self._job = -1
        self._start()
        atexit.register(self.close)  # which so comes before Ray's own shutdown

    def _start(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = _Actor.options(scheduling_strategy=here, runtime_env=runtime_environment())
        with shared.held_still():
            self._actor = actor.remote(self._settings, self._surroundings)
            for token, boxed in self._values.items():
                self._actor.mirror.remote(token, boxed)
        self._arrived: deque[Delivery | Lost] = deque()
        self._replies, self._reply = 0, self._actor.deliveries.remote(0)
        self._answered = False

    def _send_program(self, *, is_new_plan: bool) -> None:
        if self._sender.shipment is None:
            return
        stored, before = {}, self._loaded.files if self._loaded else {}
        for token, file in self._sender.files.items():
            if not shared.holds_a_value(file):
                stored[token] = before.get(token) or shipping.store(file)
            elif token not in self._values:
                shared.follow(file, self._on_set)
        self._loaded = shipping.StoredLoad(self._sender.shipment, stored, is_new_plan)
        self._actor.load.remote(self._loaded)

    def _on_set(self, token: bytes, contents: bytes) -> None:
        """It reaches each worker ahead of all work that is handed out later."""
        if self._is_connected():
            self._values[token] = boxed = [ray.put(contents)]
            self._actor.mirror.remote(token, boxed)

    def request(self, message: Request) -> None:
        self._check()
        if isinstance(message, Begin):
            self._job = message.job
        self._actor.tell.remote(*sealed([message]))

    def poll(self) -> Delivery | None:
        self._check()
        while self._arrived or self._collect():
            delivery = self._arrived[0]
            if isinstance(delivery, Lost):
                raise delivery
            if delivery.job != self._job:
                self._arrived.popleft()
                continue
            if (cargo := cargo_of(delivery.packed)) is not None and cargo.ref is not None:
                if not _is_here(cargo.ref):
                    return None
                cargo.fetch()  # now, since only here can a loss be recovered from
            self._arrived.popleft()
            return delivery
        return None

    def _collect(self) -> bool:
        if not (self._answered or _is_here(self._reply)):
            return False
        try:
            reply = ray.get(self._reply)
        except RayError as error:
            raise self._loss(error) from None
        number, self._answered = self._replies + 1, False
        self._replies, self._reply = number, self._actor.deliveries.remote(number)
        messages = unseal(*reply)
        self._arrived += [each for each in messages if type(each) is not Logged]
        for message in messages:
            if type(message) is Logged:
                logs.handle(message)
        return bool(self._arrived)

    def wait(self, tick: Tick | None) -> None:
        first = self._arrived[0] if self._arrived else None
        cargo = cargo_of(first.packed) if isinstance(first, Delivery) else None
        awaited = (self._reply if cargo is None else cargo.ref).future()
        while not futures.wait([awaited], TICK_SECONDS).done:
            self._check()
            if tick is not None:
                tick()
            if cargo is not None and (lost := self.report(patience=TICK_SECONDS).lost):
                raise lost  # Ray may look for the objects of a lost node for minutes
        self._answered = cargo is None

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        self._check()
        try:
            asked = self._actor.report.remote(Ask(0, filling, history)).future()
            if futures.wait([asked], patience).done:
                self._last_report = self._before.then(asked.result())
        except RayError as error:
            return self._last_report._replace(full=True, worker_pids=(), lost=self._loss(error))
        return self._last_report

    def stacks(self) -> str:
        with contextlib.suppress(RayError):
            return of_processes(ray.get(self._actor.stacks.remote(), timeout=2 * STACKS_SECONDS))
        return "The workers have not started, or do not answer."

    def close(self) -> None:
        if self._closed:
            return
        atexit.unregister(self.close)
        shared.unfollow(self._on_set)
        super().close()
        self._loaded = None
        self._values.clear()
        self._arrived.clear()

    def _stop(self) -> None:
        if not self._is_connected():
            return
        with contextlib.suppress(Exception):  # it may be dead, or of a cluster that is gone
            try:
                ray.get(self._actor.close.remote(), timeout=CLOSING_SECONDS + 1)
            finally:
                ray.kill(self._actor)

    def _loss(self, error: RayError) -> Lost:
        if self._closed:  # by another thread
            raise closed_early()
        who = "The actor that coordinates the workers and runs serial stages"
        return Lost(who, f"died ({in_rays_words(error)})", "before its work was done", None)

    def _is_connected(self) -> bool:
        return os.getpid() == self._owner and _connection() == self._connection

    def _check(self) -> None:
        if self._closed:
            raise closed_early()
        if not self._is_connected():
            raise PipelineError(
                "This loader's connection to Ray has ended, by ray.shutdown() or a fork. Call "
                "prefetch() in the process that reads the data, while it is connected."
            )


def _connection() -> tuple[str, str] | None:
    """It is another after `ray.shutdown()` and `ray.init()`, where no reference is valid."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _is_here(ref: Any) -> bool:
    return bool(ray.wait([ref], timeout=0)[0])
