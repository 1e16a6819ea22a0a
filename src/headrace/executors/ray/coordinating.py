"""The coordinator's actor. It runs on the trainer's node, so the two have one clock and store.

The trainer's calls run one by one, in their order. Only the call that waits for deliveries, and
those that must work while the others are stuck, have threads of their own.
"""

import contextlib
import gc
import os
import queue
import sys
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from headrace.executors.coordination.coordinator import Coordinator
from headrace.executors.process.coordinating import SWITCH_SECONDS
from headrace.executors.process.launch_messages import CLEAN_UP_SECONDS, GRACE_SECONDS
from headrace.executors.process.working import GC_THRESHOLD
from headrace.executors.program.modules import logs
from headrace.executors.program.replica import Replica, Unopened
from headrace.executors.ray import shipping
from headrace.executors.ray.codec import StoreCodec, sealed, unseal
from headrace.executors.ray.link import ActorLink
from headrace.executors.ray.working import dump_stacks
from headrace.protocol.losses import Lost
from headrace.protocol.messages import Delivery, Logged, Settings
from headrace.protocol.reports import Ask, Report
from headrace.scheduler.flow.tuning import Tuning
from headrace.worker.loop import Interrupted

STACKS_SECONDS = 3.0
CLOSING_SECONDS = 2 * GRACE_SECONDS + CLEAN_UP_SECONDS

# The trainer unpickles a reply at once, between two of its steps.
MOST_DELIVERIES_A_REPLY = 64


# A message through Ray costs many times one through a socket, so tasks are longer and larger.
TUNING = Tuning(
    task_seconds=0.1,
    seconds_per_worker=0.01,
    step_bytes=96_000_000,
    fills_steps=True,
    always_has_room=False,
)


class CoordinatorActor:
    def __init__(self, settings: Settings, surroundings: shipping.Surroundings) -> None:
        surroundings.enter()
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.set_threshold(GC_THRESHOLD)
        self._surroundings = surroundings
        self._deliveries: queue.SimpleQueue[Delivery | Logged | Lost] = queue.SimpleQueue()
        self._last_reply: dict[int, tuple[bytes, list[Any]]] = {}
        self._values: dict[bytes, list[Any]] = {}
        self._load: shipping.StoredLoad
        self._replica, self._files = Replica(in_pool=False), shipping.ActorFiles()
        self._lost: Lost | None = None
        codec = StoreCodec(puts=True, on_lost=self._give_up)
        self._coordinator = Coordinator(
            settings, codec, self._spawn, self._deliveries.put, tuning=TUNING
        )
        self._coordinator.before_task = self._replica.draws.before_task
        logs.send_through(self._deliveries.put)

    def load(self, load: shipping.StoredLoad) -> None:
        with self._coordinator.lock:
            self._load = load
            for worker in self._workers():
                worker.call("load", load)
            unopened = Unopened(self._replica, load.shipment, lambda: self._files.of(load))
            self._coordinator.load(unopened.plan, is_new=load.is_new_plan)

    def mirror(self, token: bytes, contents: list[Any]) -> None:
        """The reference is in a list, or Ray would pass what it refers to."""
        self._files.mirror(token, *contents)
        with self._coordinator.lock:
            self._values[token] = contents
            for worker in self._workers():
                worker.call("mirror", token, contents)

    def tell(self, data: bytes, refs: list[Any]) -> None:
        [message] = unseal(data, refs)
        self._coordinator.on_request(message)

    def report(self, ask: Ask) -> Report:
        report = self._coordinator.report(ask)
        if report.workers and not report.worker_pids:
            report = report._replace(starting=True)
        return report if self._lost is None else report._replace(full=True, lost=self._lost)

    @ray.method(concurrency_group="stream")
    def deliveries(self, number: int) -> tuple[bytes, list[Any]]:
        """Waits for one, and gives those that are there. After a Ctrl-C it may be asked twice."""
        if number not in self._last_reply:
            self._last_reply.clear()
            found = [self._deliveries.get()]
            while len(found) < MOST_DELIVERIES_A_REPLY and not self._deliveries.empty():
                found.append(self._deliveries.get())
            self._last_reply[number] = sealed(found)
        return self._last_reply[number]

    @ray.method(concurrency_group="aside")
    def stacks(self) -> dict[str, str]:
        asked = {w: w.actor.stacks.remote() for w in self._workers() if w.actor is not None}
        _wait_for_all(list(asked.values()), STACKS_SECONDS)
        dumps = {f"The actor of the serial stages, {os.getpid()},": dump_stacks()}
        for worker in self._workers():
            if worker not in asked or worker.identity is None:
                dumps[f"Worker number {worker.index}, which Ray has not started yet,"] = ""
                continue
            title = f"Worker {worker.pid} on {worker.identity.address}"
            dumps[title] = ""
            with contextlib.suppress(RayError):
                dumps[title] = ray.get(asked[worker], timeout=0)
        return dumps

    @ray.method(concurrency_group="aside")
    def close(self) -> None:
        self._coordinator.close(GRACE_SECONDS / 2)
        workers = self._workers()
        _wait_for_all([w.stopping for w in workers if w.stopping is not None], CLOSING_SECONDS)
        for worker in workers:
            worker.kill()

    def _workers(self) -> list[ActorLink]:
        return [w for w in self._coordinator.workers if isinstance(w, ActorLink)]

    def _spawn(self, index: int) -> ActorLink:
        worker = ActorLink(index, self._coordinator, self._surroundings)
        for token, contents in self._values.items():
            worker.call("mirror", token, contents)
        worker.call("load", self._load)
        return worker

    def _give_up(self, lost: Lost) -> NoReturn:
        """A block that a thread of this process needs is gone, and with it the job."""
        self._lost = lost
        self._deliveries.put(lost)
        raise Interrupted


def _wait_for_all(refs: list[Any], seconds: float) -> None:
    if refs:
        ray.wait(refs, num_returns=len(refs), timeout=seconds)
