"""The coordinator's process: a loop that brings it the messages of all its sockets.

Nothing here waits for a peer. A message that a socket cannot take joins that channel's backlog,
which the loop sends when there is room. Other threads leave the selector alone, and hand the loop
a chore instead. The process ends when the trainer or the launcher hangs up.
"""

import contextlib
import functools
import itertools
import os
import resource
import selectors
import socket
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from headrace.executors.coordination.coordinator import Coordinator
from headrace.executors.coordination.links import WorkerLink
from headrace.executors.process import shipping, working
from headrace.executors.process.channel import Channel
from headrace.executors.process.launch_messages import GRACE_SECONDS, Exited, Setup, Spawn, Spawned
from headrace.executors.program.modules import logs
from headrace.executors.program.replica import Replica, Unopened
from headrace.protocol.reports import Ask
from headrace.support import _native
from headrace.support.system.memory_file import MemoryFile

# A serial stage must not keep the loop from handing out work for long.
SWITCH_SECONDS = 0.0005

# For a serial segment's output, such as batches of windows. One core cannot fill the memory bus.
MOST_COPYING_THREADS = 4

COORDINATOR_REGION = 1


def main(setup: Setup, launcher: socket.socket) -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    _native.set_copying_threads(min(MOST_COPYING_THREADS, setup.settings.most_workers))
    with contextlib.suppress(ValueError, OSError):  # it has a socket for each worker
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = _Server(setup, launcher)
    server.serve()
    logs.send_through(None)
    server.coordinator.close(GRACE_SECONDS / 2)


class _ProcessLink(WorkerLink):
    def __init__(self, index: int, channel: Channel, post: Callable[..., None]) -> None:
        super().__init__(index)
        self.channel = channel
        self.outgoing = shipping.Outgoing(functools.partial(post, channel))
        self._post = post

    def send(self, *messages: Any) -> None:
        self._post(self.channel, *messages)

    def stop(self) -> None:
        self.channel.hang_up()


class _Server:
    def __init__(self, setup: Setup, launcher: socket.socket) -> None:
        self._control = Channel(socket.socket(fileno=setup.control))
        self._deliveries = Channel(socket.socket(fileno=setup.deliveries))
        self._launcher = Channel(launcher)
        self._regions = itertools.count(COORDINATOR_REGION + 1)
        self._unborn: dict[int, _ProcessLink] = {}
        self._asks: list[Ask] = []
        self._load: shipping.Load | None = None
        self._files: dict[bytes, MemoryFile] = {}
        self._incoming = shipping.Incoming(self._control)
        self._replica = Replica(in_pool=False)
        self._serving = True
        self._selector = selectors.DefaultSelector()
        self._chores: deque[Callable[[], object]] = deque()
        self._bell, self._ringer = os.pipe()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._listen(self._control, self._on_control)
        self._listen(self._deliveries, self._on_control)
        self._listen(self._launcher, self._on_launcher)
        codec = working.open_memory(setup, COORDINATOR_REGION)
        self.coordinator = Coordinator(
            setup.settings,
            codec,
            self._spawn,
            lambda delivery: self._post(self._deliveries, delivery),
            on_memory=codec.memory.set_budget,
        )
        if (given := setup.given) is None:
            self.coordinator.before_task = self._replica.draws.before_task
            logs.send_through(self.coordinator.deliver)
        else:
            self.coordinator.load(lambda: given[0])

    def serve(self) -> None:
        while self._serving:
            for key, events in self._selector.select():
                if key.data is None:
                    os.read(self._bell, 4096)
                    while self._chores:
                        self._chores.popleft()()
                    continue
                channel, on_message = key.data
                if events & selectors.EVENT_WRITE and channel.flush():
                    self._selector.modify(key.fileobj, selectors.EVENT_READ, key.data)
                if events & selectors.EVENT_READ:
                    self._read(channel, on_message)

    def _read(self, channel: Channel, on_message: Callable[[Any], None]) -> None:
        if channel.socket.fileno() < 0:
            return
        try:
            messages = channel.arrived()
        except EOFError:
            # A worker's end is acted on when the launcher says how it died.
            self._selector.unregister(channel.socket)
            self._serving &= channel not in (self._control, self._deliveries, self._launcher)
            return
        for message in messages:
            on_message(message)

    def _in_loop(self, chore: Callable[[], object]) -> None:
        """Only the loop's thread may touch the selector."""
        self._chores.append(chore)
        os.write(self._ringer, b"\0")

    def _listen(self, channel: Channel, on_message: Callable[[Any], None]) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, (channel, on_message))

    def _post(self, channel: Channel, *messages: Any, attach: Any = None) -> None:
        if channel.post(*messages, attach=attach):
            self._in_loop(lambda: self._await_room(channel))

    def _await_room(self, channel: Channel) -> None:
        with contextlib.suppress(KeyError, ValueError):  # its peer has gone
            data = self._selector.get_key(channel.socket).data
            self._selector.modify(
                channel.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, data
            )

    def _on_control(self, message: Any) -> None:
        if isinstance(message, shipping.Attach):
            self._incoming.attach(message)
        elif isinstance(message, shipping.Load):
            self._on_load(message)
        elif isinstance(message, Ask):
            self._asks.append(message)
            self._answer()
        else:
            self.coordinator.on_request(message)

    def _answer(self) -> None:
        """Waits until every worker has its pid, which takes milliseconds."""
        with self.coordinator.lock:
            while self._asks and not self._unborn:
                self._post(self._control, self.coordinator.report(self._asks.pop(0)))

    def _on_load(self, load: shipping.Load) -> None:
        with self.coordinator.lock:
            self._load, self._files = load, self._incoming.files_of(load)
            for worker in self.coordinator.workers:
                if isinstance(worker, _ProcessLink):
                    worker.outgoing.send(load, self._files)
            unopened = Unopened(self._replica, load.shipment, self._files.copy)
            self.coordinator.load(unopened.plan, is_new=load.is_new_plan)

    def _spawn(self, index: int) -> WorkerLink:
        own, theirs = socket.socketpair()
        region = next(self._regions)
        worker = self._unborn[region] = _ProcessLink(index, Channel(own), self._post)
        self._in_loop(
            lambda: self._listen(worker.channel, lambda m: self.coordinator.on_message(worker, m))
        )
        self._post(self._launcher, Spawn(region, index), attach=_ClosedOnceSent(theirs))
        if self._load is not None:
            worker.outgoing.send(self._load, self._files)
        return worker

    def _on_launcher(self, message: Spawned | Exited) -> None:
        with self.coordinator.lock:
            if isinstance(message, Spawned):
                self._unborn.pop(message.region).pid = message.pid
                self._answer()
                return
            for worker in self.coordinator.workers:
                if worker.pid == message.pid and isinstance(worker, _ProcessLink):
                    self._bury(worker, message.how)

    def _bury(self, worker: _ProcessLink, how: str) -> None:
        with contextlib.suppress(EOFError):
            while (message := worker.channel.poll()) is not None:
                self.coordinator.on_message(worker, message)
        with contextlib.suppress(KeyError):
            self._selector.unregister(worker.channel.socket)
        self.coordinator.on_death(worker, how)
        worker.channel.socket.close()


class _ClosedOnceSent:
    """The channel drops what it has sent, and this then closes the socket without a warning."""

    def __init__(self, connection: socket.socket) -> None:
        self.fileno = connection.fileno
        self._close = connection.close

    def __del__(self) -> None:
        self._close()
