"""The trainer's end of process mode.

It has three sockets. Requests and reports go over `control`, and blocks come over `deliveries`;
both lead to the coordinator. The `lifeline` leads to the launcher, which ends every process of the
loader once that socket closes, however the trainer has ended.

It starts no thread, and only reads what is ready, so it never competes for the trainer's GIL.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from typing import cast

from headrace.executors.process import portability
from headrace.executors.process.channel import Channel
from headrace.executors.process.launch_messages import (
    CLEAN_UP_SECONDS,
    GRACE_SECONDS,
    Closing,
    Setup,
    Stacks,
)
from headrace.executors.process.shipping import Load, Outgoing
from headrace.executors.program.modules import logs
from headrace.executors.remote import RemoteExecutor
from headrace.executors.stacks import of_processes
from headrace.graph.node import Node
from headrace.protocol.executor import TICK_SECONDS, Assignment, Tick, closed_early
from headrace.protocol.losses import Lost
from headrace.protocol.messages import Delivery, Logged, Request, Settings
from headrace.protocol.packed_blocks import Codec
from headrace.protocol.reports import Ask, Report
from headrace.support import _native
from headrace.support.errors import PipelineError

_BOOT = """\
import gc, sys
gc.disable()
lifeline, *sys.path[:] = sys.argv[1:]
from headrace.executors.process.launcher import main
main(int(lifeline))"""

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

STACKS_SECONDS = 5.0
LOCK_SECONDS = 0.5

# How long the launcher may take to say how the coordinator died.
CAUSE_SECONDS = 1.0

# A worker may be given time to clean up twice: for its step, and for what its tasks have open.
CLOSING_SECONDS = 2 * (GRACE_SECONDS + CLEAN_UP_SECONDS)

_running: weakref.WeakSet[ProcessExecutor] = weakref.WeakSet()


class ProcessExecutor(RemoteExecutor):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, on_other_machines=False)
        self._environment = _worker_environment()
        self._ask_numbers = itertools.count(1)
        self._ask_lock = threading.Lock()
        self._serial_stages = ""
        self._forked = False
        self._start()

    def _start(self) -> None:
        self._file = portability.create_memory()
        own, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._lifeline, self._control, self._deliveries = map(Channel, own)
        _, control, deliveries = (connection.fileno() for connection in theirs)
        self._lost: Lost | None = None
        self._outgoing: Outgoing | None = None
        _running.add(self)  # A launcher that is forked must close the trainer's ends.
        try:
            self._launcher = self._launch(theirs)
        except BaseException:
            _running.discard(self)
            self._close_descriptors()
            raise
        finally:
            for connection in theirs:
                connection.close()
        try:
            layout = self._map_memory()
        except BaseException:
            _running.discard(self)
            self._launcher.kill()  # it has no children before its setup
            self._launcher.wait()
            self._close_descriptors()
            raise
        memory = self._file.descriptor
        self._lifeline.send(Setup(self._settings, memory, layout, control, deliveries))

    def _launch(self, connections: tuple[socket.socket, ...]) -> subprocess.Popen[bytes]:
        descriptors = [connection.fileno() for connection in connections]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        try:
            return subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, str(descriptors[0]), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=self._environment,
                pass_fds=(*descriptors, self._file.descriptor),
                start_new_session=True,  # Ctrl-C is for the trainer
            )
        except (OSError, TypeError) as error:
            raise portability.cannot_run(f"starting {sys.executable!r} failed: {error}") from error

    def _map_memory(self) -> portability.MemoryLayout:
        from headrace.executors.process.codec import SharedCodec  # While the launcher starts.

        layout = portability.lay_out(self._file, self._settings)
        self._memory = _native.Memory(self._file.descriptor, 0, *layout)
        self.codec: Codec = SharedCodec(self._memory, layout)
        return layout

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        assignments = super().load(node, ordered=ordered)
        where = ((stage.name, assignments.get(stage.number)) for stage in node.walk())
        self._serial_stages = ", ".join({name: None for name, at in where if at and not at.in_pool})
        return assignments

    def _send_program(self, *, is_new_plan: bool) -> None:
        if (shipment := self._sender.shipment) is not None:
            self._outgoing = self._outgoing or Outgoing(self._control.send)
            self._outgoing.send(Load(shipment, is_new_plan), self._sender.files)

    def request(self, message: Request) -> None:
        self._check()
        self._control.send(message)

    def poll(self) -> Delivery | None:
        self._check()
        try:
            while type(message := self._deliveries.poll()) is Logged:
                logs.handle(message)
        except EOFError:
            raise self._loss() from None
        return cast(Delivery | None, message)

    def wait(self, tick: Tick | None) -> None:
        while not self._deliveries.wait(tick and TICK_SECONDS) and tick:
            tick()

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        self._check()
        # A signal handler may ask while the code that it has interrupted holds either lock.
        if not (
            self._control.is_free(LOCK_SECONDS) and self._ask_lock.acquire(timeout=LOCK_SECONDS)
        ):
            return self._last_report
        try:
            number = next(self._ask_numbers)
            self._control.send(Ask(number, filling, history))
            while self._control.wait(patience):
                report: Report = self._control.receive()
                self._last_report = self._before.then(report)
                if report.number == number:  # or else it is an answer that nobody waited for
                    break
        except EOFError:
            return self._last_report._replace(full=True, worker_pids=(), lost=self._loss())
        finally:
            self._ask_lock.release()
        return self._last_report

    def stacks(self) -> str:
        self._lifeline.send(Stacks({}))
        with contextlib.suppress(EOFError):
            while self._lifeline.wait(STACKS_SECONDS):
                if isinstance(answer := self._lifeline.receive(), Stacks):
                    return of_processes(answer.dumps)
        return "The workers have not started, or do not answer."

    def close(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # Workers may have logged since the last look.
            while (message := self._deliveries.poll()) is not None:
                if type(message) is Logged:
                    logs.handle(message)
        super().close()

    def _stop(self) -> None:
        _running.discard(self)
        self._lifeline.send(Closing())
        for channel in (self._control, self._deliveries):
            channel.hang_up()
        try:
            if not self._launcher_ends():
                self._launcher.kill()
            if self._launcher.wait():
                _end_session(self._launcher.pid)
        finally:
            self._memory.retire()
            self._close_descriptors()

    def _launcher_ends(self) -> bool:
        """A debugger or a scheduler may have stopped it, and it may be stopped again."""
        self._launcher.send_signal(signal.SIGCONT)
        with contextlib.suppress(EOFError, OSError):
            while self._lifeline.wait(CLOSING_SECONDS):
                self._lifeline.arrived()
            return False
        return True

    def _close_descriptors(self) -> None:
        for channel in (self._lifeline, self._control, self._deliveries):
            channel.socket.close()
        self._file.close()

    def _loss(self) -> Lost:
        if self._closed:  # by another thread
            raise closed_early()
        if self._lost is None:
            how = "ended"
            with contextlib.suppress(EOFError, OSError, ValueError):
                how = self._lifeline.receive().how if self._lifeline.wait(CAUSE_SECONDS) else how
            stages = self._serial_stages
            where = f"with work of stage {stages}" if stages else "before its work was done"
            self._lost = Lost("The process that coordinates the workers", how, where, None)
        return self._lost

    def _check(self) -> None:
        if self._forked:
            raise PipelineError(
                "This loader was started before the process forked, and belongs to the parent. "
                "Call prefetch() in the process that reads the data."
            )


def _end_session(leader: int) -> None:
    """Ends what a launcher that was killed has left. Its session holds no other process."""
    with contextlib.suppress(OSError):
        for entry in os.listdir("/proc"):  # noqa: PTH208
            with contextlib.suppress(OSError, ValueError):
                if os.getsid(int(entry)) == leader:
                    os.kill(int(entry), signal.SIGKILL)


def _worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if not any(name in environment for name in _THREAD_COUNTS):
        environment |= dict.fromkeys(_THREAD_COUNTS, "1")
    return environment | gpu_environment() | hash_environment()


def hash_environment() -> dict[str, str]:
    """The trainer's own seed cannot be read. With a fixed one, all workers of all loaders agree."""
    return {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0"}


def gpu_environment() -> dict[str, str]:
    if gpus := os.environ.get("HEADRACE_WORKER_GPUS"):
        return {"CUDA_VISIBLE_DEVICES": gpus}
    return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def _disown_in_child() -> None:
    """A child's copy of the lifeline would hide the trainer's death from the launcher."""
    for executor in list(_running):
        executor._forked = True
        if (launcher := vars(executor).get("_launcher")) is not None:
            launcher.returncode = 0  # not this process's child, so not its to wait for
        executor._close_descriptors()
    _running.clear()


os.register_at_fork(after_in_child=_disown_in_child)
