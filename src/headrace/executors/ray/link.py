"""The coordinator's end of a worker's actor: a thread that starts it and reads what it says.

Calls that come before Ray has started the actor are kept, and made in their order once it has. The
actor's death ends its stream of messages, so the coordinator hears of that after all else.
"""

import sys
import threading
import time
from typing import Any, NoReturn

import ray

from headrace.executors.coordination.coordinator import Coordinator
from headrace.executors.coordination.links import WorkerLink
from headrace.executors.ray.codec import sealed, unseal
from headrace.executors.ray.shipping import Surroundings, runtime_environment
from headrace.executors.ray.words import in_rays_words
from headrace.executors.ray.working import GROUPS, MESSAGES_A_STREAM, Identity, WorkerActor
from headrace.protocol.messages import Calling

CPU_PATIENCE_SECONDS = 3.0
LOOK_SECONDS = 0.25

_Actor: Any = ray.remote(concurrency_groups=GROUPS, enable_task_events=False)(WorkerActor)  # type: ignore[call-overload]


class ActorLink(WorkerLink):
    def __init__(self, index: int, coordinator: Coordinator, surroundings: Surroundings) -> None:
        super().__init__(index)
        self.actor: Any = None
        self.identity: Identity | None = None
        self.stopping: Any = None
        self._coordinator = coordinator
        self._surroundings = surroundings
        self._candidates: list[Any] = []
        self._early_calls: list[tuple[str, tuple[Any, ...]]] = []
        self._stopped = False
        threading.Thread(target=self._attend, name="headrace-listener", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> None:
        """The caller holds the coordinator's lock, which keeps the calls in order."""
        if self.actor is None:
            self._early_calls.append((method, arguments))
        else:
            getattr(self.actor, method).remote(*arguments)

    def send(self, *messages: Any) -> None:
        self.call("tell", *sealed(messages))

    def stop(self) -> None:
        self._stopped = True
        if self.actor is not None:
            self.stopping = self.actor.stop.remote()

    def kill(self) -> None:
        for actor in self._candidates:
            ray.kill(actor)

    def _attend(self) -> None:
        try:
            self._start()
            self._listen()
        except Exception as error:
            what = f"on {self.identity.address} died" if self.identity else "could not start"
            how = f"{what} ({in_rays_words(error)})"
        with self._coordinator.lock:
            if not self._stopped:
                self._coordinator.on_death(self, how)
                self.kill()

    def _start(self) -> None:
        """A worker asks for a CPU. If there is none and the work cannot go on, it does without."""
        since, asked = time.monotonic(), dict([self._candidate(cpus=1)])
        while not (answered := ray.wait(list(asked), timeout=LOOK_SECONDS)[0]):
            overdue = len(asked) == 1 and time.monotonic() - since > CPU_PATIENCE_SECONDS
            if overdue and self._is_needed() and ray.available_resources().get("CPU", 0) < 1:
                asked.update([self._candidate(cpus=0)])
        identity: Identity = ray.get(answered[0])
        with self._coordinator.lock:
            self.actor, self.identity, self.pid = asked.pop(answered[0]), identity, identity.pid
            for method, arguments in self._early_calls:
                self.call(method, *arguments)
            self._early_calls.clear()
        for other in asked.values():
            ray.kill(other)
        if self.actor is not self._candidates[0]:
            print(_NO_CPU, file=sys.stderr)

    def _candidate(self, cpus: int) -> tuple[Any, Any]:
        options = _Actor.options(
            num_cpus=cpus, scheduling_strategy="SPREAD", runtime_env=runtime_environment()
        )
        actor = options.remote(self.index, self._surroundings)
        self._candidates.append(actor)
        return actor.identity.remote(), actor

    def _is_needed(self) -> bool:
        with self._coordinator.lock:
            started = any(worker.pid for worker in self._coordinator.workers)
            return not self._stopped and (bool(self.state.tasks) or not (started or self.index))

    def _listen(self) -> NoReturn:
        here = ray.get_runtime_context().get_node_id()
        far = self.identity is not None and self.identity.node != here
        while True:
            stream = self.actor.stream.remote()
            for _ in range(MESSAGES_A_STREAM):
                self._hear(stream, far=far)

    def _hear(self, stream: Any, *, far: bool) -> None:
        data, refs = ray.get(next(stream))
        refs = [next(stream) if ref is None else ref for ref in refs]
        if refs and far:  # starts the transfer, so that the buffer fills on the trainer's node
            ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=True)
        [message] = unseal(data, refs)
        with self._coordinator.lock:
            self._coordinator.on_message(self, message)
            if isinstance(message, Calling):
                self.call("acknowledge")


_NO_CPU = (
    "A worker that a loader needs got no CPU of the cluster in time, so it runs without one of its "
    "own. Add nodes, or divide the CPUs among the loaders with prefetch(workers=...)."
)
