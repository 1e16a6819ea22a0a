"""The launcher: a fresh interpreter that forks the coordinator and the workers, and outlives them.

It has imported NumPy and Headrace and nothing of the user's, and has no threads, so forking it is
safe where forking the trainer is not. Its children start in milliseconds and share its memory.

Each child leads a process group. When the trainer hangs up, or dies, the children get a moment to
clean up, and then each group is killed, with whatever processes user code has started in it.
"""

import contextlib
import faulthandler
import gc
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from headrace.executors.process import coordinating, working
from headrace.executors.process.channel import Channel
from headrace.executors.process.launch_messages import (
    CLEAN_UP_SECONDS,
    GRACE_SECONDS,
    Closing,
    Exited,
    Setup,
    Spawn,
    Spawned,
    Stacks,
)

# Nothing else sends it to a process with no terminal, and it does no harm where it is not handled.
DUMP_SIGNAL = signal.SIGWINCH
DUMP_SECONDS = 0.5
DUMP_PAUSE_SECONDS = 0.02

_PID = struct.Struct("i")

Work = Callable[[], None]


def main(lifeline: int) -> NoReturn:
    launch(Channel(socket.socket(fileno=lifeline)), lambda work: work)


def launch(trainer: Channel, as_worker: Callable[[Work], Work], **own_setup: Any) -> NoReturn:
    """`as_worker` may wrap what a worker runs. `own_setup` replaces fields of the trainer's."""
    _leave_signals_to_the_trainer()
    try:
        setup: Setup = trainer.receive()._replace(**own_setup)
    except EOFError:
        os._exit(0)
    for descriptor in (setup.memory, setup.control, setup.deliveries):
        os.set_inheritable(descriptor, False)
    launcher = _Launcher(trainer)
    gc.freeze()  # a collection in a child would write to, and so copy, every object's page
    gc.enable()  # it was off for the imports
    own, theirs = socket.socketpair()
    requests = launcher.requests = Channel(own)
    coordinator = launcher.fork(lambda: coordinating.main(setup, theirs))
    theirs.close()
    os.close(setup.control)
    os.close(setup.deliveries)

    def spawn(message: Spawn) -> None:
        connection = socket.socket(fileno=requests.descriptors.popleft())
        with contextlib.closing(connection):
            notify = launcher.say_cleaning_up
            pid = launcher.fork(as_worker(lambda: working.main(setup, message, connection, notify)))
        requests.send(Spawned(message.region, pid))

    try:
        launcher.serve(spawn, coordinator)
    except Exception:
        traceback.print_exc()
    finally:
        launcher.end_children()
    os._exit(0)


def _leave_signals_to_the_trainer() -> None:
    """A scheduler may signal every process of a job. The trainer needs its data to save a state."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, this ends at an exec


class _Launcher:
    def __init__(self, trainer: Channel) -> None:
        self._trainer = trainer
        self.requests: Channel
        self._children: set[int] = set()
        self._orderly = False
        self._exits, self._exit_signals = os.pipe()
        self._cleaning, self._cleaning_notices = os.pipe()
        self._dumps, self._dump_sink = os.pipe()
        os.set_blocking(self._exit_signals, False)
        signal.set_wakeup_fd(self._exit_signals, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def fork(self, run: Work) -> int:
        pid = os.fork()
        if pid:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # as the child does, so that neither can be too late
            self._children.add(pid)
            return pid
        status = 1
        try:
            self._become_child()
            run()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(status)

    def _become_child(self) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._trainer.socket.close()
        self.requests.socket.close()
        for descriptor in (self._exits, self._exit_signals, self._cleaning, self._dumps):
            os.close(descriptor)
        for descriptor in self.requests.descriptors:
            os.close(descriptor)
        faulthandler.register(DUMP_SIGNAL, self._dump_sink)
        os.register_at_fork(after_in_child=_restore_signals)

    def say_cleaning_up(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._cleaning_notices, _PID.pack(os.getpid()))

    def serve(self, spawn: Callable[[Spawn], None], coordinator: int) -> None:
        sources = [self._trainer.socket.fileno(), self.requests.socket.fileno(), self._exits]
        while self._hear_trainer(coordinator):
            readable = _readable(sources, None)
            if self.requests.socket.fileno() in readable:
                try:
                    for message in self.requests.arrived():
                        spawn(message)
                except EOFError:
                    sources.remove(self.requests.socket.fileno())
            if self._exits in readable:
                for exited in self._reap():
                    (self._trainer if exited.pid == coordinator else self.requests).send(exited)

    def _hear_trainer(self, coordinator: int) -> bool:
        """Whether it is still there. A message may have been read along with the one before."""
        with contextlib.suppress(EOFError):
            while isinstance(message := self._trainer.poll(), Stacks):
                self._trainer.send(self._stacks(coordinator))
            self._orderly = isinstance(message, Closing)
            return message is None
        return False

    def _stacks(self, coordinator: int) -> Stacks:
        """By a signal, which gets an answer from a child that is stuck with the GIL too."""
        dumps = {}
        for pid in sorted(self._children):
            os.kill(pid, DUMP_SIGNAL)
            dump = b""
            while _readable([self._dumps], DUMP_PAUSE_SECONDS if dump else DUMP_SECONDS):
                dump += os.read(self._dumps, 1 << 16)
            title = f"The process of the serial stages, {pid}," if pid == coordinator else None
            dumps[title or f"Worker {pid}"] = dump.decode(errors="replace")
        return Stacks(dumps)

    def _reap(self) -> list[Exited]:
        os.read(self._exits, 4096)
        exited = []
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._children.remove(pid)
                _kill_group(pid)
                exited.append(Exited(pid, _describe(os.waitstatus_to_exitcode(status))))
        return exited

    def end_children(self) -> None:
        self.requests.hang_up()
        deadlines = dict.fromkeys(self._children, time.monotonic() + GRACE_SECONDS)
        while self._children:
            first = min(self._children, key=deadlines.__getitem__)
            if deadlines[first] <= time.monotonic():
                _kill_group(first)
                deadlines[first] = time.monotonic() + GRACE_SECONDS
            readable = _readable([self._exits, self._cleaning], deadlines[first] - time.monotonic())
            if self._exits in readable:
                self._reap()
            if self._cleaning in readable:
                for (pid,) in _PID.iter_unpack(os.read(self._cleaning, 4096)):
                    if self._orderly:
                        deadlines[pid] = time.monotonic() + CLEAN_UP_SECONDS


def _restore_signals() -> None:
    """For the processes that user code forks, which it will expect to be able to terminate."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _readable(descriptors: list[int], seconds: float | None) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {
        number for number, _ in poller.poll(None if seconds is None else max(0, seconds) * 1000)
    }


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", as the system does when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
