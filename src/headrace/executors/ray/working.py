"""A worker's actor. Calls bring it messages, and a long call streams back what it says.

What a call yields belongs to the caller. So finished blocks are the coordinator's, and outlive a
worker that dies after making them; and the death comes in that stream, after all that it had said.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ray

from headrace.executors.process.launch_messages import CLEAN_UP_SECONDS, GRACE_SECONDS
from headrace.executors.process.working import GC_THRESHOLD, PATIENCE_SECONDS
from headrace.executors.program.modules import logs
from headrace.executors.program.replica import Replica, Unopened
from headrace.executors.ray import shipping
from headrace.executors.ray.codec import Cargo, StoreCodec, seal, unseal
from headrace.graph.context.scope import Scope, set_process_scope
from headrace.protocol.messages import Calling, Ready
from headrace.worker.loop import Interrupted, Worker

GROUPS = {"stream": 1, "aside": 2}
"""Ray runs each on threads of its own. All other calls run one by one, in their caller's order."""

# Ray keeps a record of each item until its stream ends.
MESSAGES_A_STREAM = 256


class Identity(NamedTuple):
    pid: int
    node: str
    address: str


class WorkerActor:
    def __init__(self, index: int, surroundings: shipping.Surroundings) -> None:
        surroundings.enter()
        gc.set_threshold(GC_THRESHOLD)
        self._scope = Scope(index)
        set_process_scope(self._scope)
        self._worker = Worker(self._scope, StoreCodec(puts=False), self._say)
        self._said: queue.SimpleQueue[tuple[bytes, list[Cargo], threading.Event | None]]
        self._said = queue.SimpleQueue()
        self._replica, self._files = Replica(in_pool=True), shipping.ActorFiles()
        self._worker.before_task = self._replica.draws.before_task
        logs.send_through(self._say)
        self._worker.follow_the_coordinators_pace()
        self._heard = threading.Semaphore(0)
        self._cleaning_up = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="headrace-worker", daemon=True)
        self._thread.start()

    def identity(self) -> Identity:
        node = ray.get_runtime_context().get_node_id()
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return Identity(os.getpid(), node, address)

    def load(self, load: shipping.StoredLoad) -> None:
        unopened = Unopened(self._replica, load.shipment, lambda: self._files.of(load))
        self._worker.load(unopened.programs, lambda: self._say(Ready()))

    def mirror(self, token: bytes, contents: list[Any]) -> None:
        self._files.mirror(token, *contents)

    def tell(self, data: bytes, refs: list[Any]) -> None:
        for message in unseal(data, refs):
            self._worker.handle(message)

    def acknowledge(self) -> None:
        self._heard.release()

    @ray.method(concurrency_group="stream")
    def stream(self) -> Iterator[Any]:
        """Each message with the references of its cargo; then the cargo that had none yet."""
        for _ in range(MESSAGES_A_STREAM):
            data, large, stored = self._said.get()
            yield data, [cargo.ref for cargo in large]
            yield from (cargo.parts for cargo in large if cargo.ref is None)
            del large
            if stored is not None:
                stored.set()

    @ray.method(concurrency_group="aside")
    def stacks(self) -> str:
        return dump_stacks()

    @ray.method(concurrency_group="aside")
    def stop(self) -> None:
        """Returns when generators and `per_worker` objects are closed, or have had their time."""
        logs.send_through(None)
        self._worker.stop(on_clean_up=self._cleaning_up.set)
        if not self._cleaning_up.wait(PATIENCE_SECONDS) and self._worker.in_step:
            # An exception lets a generator that loops still run its `finally`.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Interrupted)
            )
        if self._cleaning_up.wait(GRACE_SECONDS):
            self._thread.join(CLEAN_UP_SECONDS)

    def _serve(self) -> None:
        with self._scope, contextlib.suppress(Interrupted):
            self._worker.serve()

    def _say(self, message: Any) -> None:
        data, large = seal([message])
        stored = threading.Event() if large else None
        self._said.put((data, large, stored))
        if stored is not None:
            stored.wait()  # user code may be about to reuse an array
        if isinstance(message, Calling):
            self._heard.acquire()  # the call may well kill this process


def dump_stacks() -> str:
    """Without Ray's own frames, which would make every idle thread look busy."""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        own = f'"{Path(ray.__file__).parent}{os.sep}'
        return "".join(line for line in file if own not in line)
