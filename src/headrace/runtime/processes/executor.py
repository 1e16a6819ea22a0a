"""The trainer's end of process mode. It starts no thread, and only reads what is ready."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from typing import NoReturn

from headrace.core import _native
from headrace.core.errors import HeadraceError, PipelineError, WorkerDied
from headrace.core.memory_file import MemoryFile
from headrace.core.node import Node
from headrace.runtime.messages import Ask, Begin, Codec, Delivery, Report, Settings, Stalled, Taken
from headrace.runtime.processes.channel import Channel
from headrace.runtime.receiving import closed_early

_BOOT = """\
import sys
lifeline, *sys.path[:] = sys.argv[1:]
from headrace.runtime.processes.launcher import main
main(int(lifeline))"""

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_running: weakref.WeakSet[ProcessExecutor] = weakref.WeakSet()


class ProcessExecutor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._file = MemoryFile()
        os.ftruncate(self._file.descriptor, _native.MEMORY_FILE_SIZE)
        self._memory = _native.Memory(self._file.descriptor, 0, settings.memory)
        own, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._lifeline, self._control, self._deliveries = map(Channel, own)
        lifeline, control, deliveries = (connection.fileno() for connection in theirs)
        self._ask_numbers = itertools.count()
        self._ask_lock = threading.Lock()
        self._death: HeadraceError | None = None
        self._forked = False
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        try:
            self._launcher = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, str(lifeline), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=_worker_environment(),
                pass_fds=(lifeline, control, deliveries, self._file.descriptor),
                start_new_session=True,  # Ctrl-C is for the trainer
            )
        finally:
            for connection in theirs:
                connection.close()

        _running.add(self)

        # Imported only now, while the launcher is importing too.
        from headrace.runtime.processes.codec import SharedCodec
        from headrace.runtime.processes.launcher import Setup

        self.codec: Codec = SharedCodec(self._memory)
        self._lifeline.send(Setup(settings, sys.argv, self._file.descriptor, control, deliveries))

    def load(self, node: Node, *, ordered: bool) -> None:
        from headrace.runtime.plan import make_plan
        from headrace.runtime.processes.coordinating import Load
        from headrace.runtime.processes.shipping import Attach, ship

        plan = make_plan(node, self._settings.most_workers, ordered=ordered)
        files: dict[bytes, MemoryFile] = {}
        programs = ship(plan.programs, node, files)
        for_workers = list(files)
        segments = ship(plan._replace(programs=[]), node, files)
        for token, file in files.items():
            self._control.send(Attach(token), attach=file)
        self._control.send(Load(segments, programs, for_workers))

    def request(self, message: Begin | Taken | Stalled) -> None:
        self._refuse_if_forked()
        self._control.send(message)

    def poll(self) -> Delivery | None:
        self._refuse_if_forked()
        try:
            delivery: Delivery | None = self._deliveries.poll()
        except EOFError:
            self._raise_death()
        return delivery

    def wait(self) -> None:
        self._deliveries.wait()

    def report(self, *, filling: bool) -> Report:
        self._refuse_if_forked()
        with self._ask_lock:
            number = next(self._ask_numbers)
            self._control.send(Ask(number, filling))
            try:
                while True:  # past the answers to questions that were interrupted
                    self._control.wait()
                    report: Report = self._control.receive()
                    if report.number == number:
                        return report
            except EOFError:
                self._raise_death()

    def close(self) -> None:
        from headrace.runtime.processes.launcher import Closing

        _running.discard(self)
        self._death = closed_early()  # for a thread that is still waiting
        self._lifeline.send(Closing())
        for channel in (self._control, self._deliveries):
            channel.hang_up()
        try:
            self._launcher.wait()
        finally:
            self._memory.retire()
            self._close_descriptors()

    def _close_descriptors(self) -> None:
        for channel in (self._lifeline, self._control, self._deliveries):
            channel.socket.close()
        self._file.close()

    def _raise_death(self) -> NoReturn:
        if self._death is None:
            how = "ended"
            with contextlib.suppress(EOFError, OSError, ValueError):
                how = self._lifeline.receive().how if self._lifeline.wait(1.0) else how
            self._death = WorkerDied(
                f"The process that coordinates the workers and runs serial stages {how} before its "
                "work was done. prefetch(workers=0) runs the same pipeline in the caller."
            )
        raise self._death

    def _refuse_if_forked(self) -> None:
        if self._forked:
            raise PipelineError(
                "This loader was started before the process forked, and belongs to the parent. "
                "Call prefetch() in the process that reads the data."
            )


def _worker_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if not any(name in environment for name in _THREAD_COUNTS):
        environment |= dict.fromkeys(_THREAD_COUNTS, "1")
    gpus = environment["CUDA_VISIBLE_DEVICES"] = environment.get("HEADRACE_WORKER_GPUS", "")
    if not gpus:
        environment |= {"HIP_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    return environment


def _disown_in_child() -> None:
    """A child's copy of the lifeline would hide the trainer's death from the launcher."""
    for executor in list(_running):
        executor._forked = True
        executor._launcher.returncode = 0  # not this process's child, so not its to wait for
        executor._close_descriptors()
    _running.clear()


os.register_at_fork(after_in_child=_disown_in_child)
