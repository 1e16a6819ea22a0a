"""Process mode whose launcher `multiprocessing` starts, as it would start any worker.

By fork, workers inherit the whole program, so nothing of it is sent, and nothing is updated later.
By spawn, the plan is pickled by the rules of `multiprocessing`, and each worker unpickles its own.
"""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import pickle
import socket
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any

from headrace.executors.process import launcher, offsets
from headrace.executors.process.channel import Channel
from headrace.executors.process.executor import ProcessExecutor
from headrace.graph.node import Node
from headrace.protocol.executor import Assignment
from headrace.protocol.messages import Settings
from headrace.protocol.reports import Report
from headrace.scheduler.planning.planner import Plan

# At exit, `multiprocessing` waits for its children after it has run the finalizers from 0 up.
_BEFORE_THE_WAIT = 20


class ContextExecutor(ProcessExecutor):
    """`before` is the report that its own go on from."""

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        context: BaseContext,
        holders: list[Any],
        before: Report,
    ) -> None:
        self._plan, self._context, self._holders = plan, context, holders
        super().__init__(settings)
        self._before = before
        self._at_exit = multiprocessing.util.Finalize(
            None, _close, (weakref.ref(self),), exitpriority=_BEFORE_THE_WAIT
        )

    def _launch(self, connections: tuple[socket.socket, ...]) -> Any:
        descriptors = *(each.detach() for each in connections), os.dup(self._file.descriptor)
        ends = [Connection(each) for each in descriptors]
        is_fork = self._context.get_start_method() == "fork"
        # Now, since the trainer may read on before its workers are there.
        files = offsets.of_open_files(self._holders) if is_fork else None
        plan, programs = self._plan._replace(programs=[]), _Programs(self._plan.programs)
        context: Any = self._context
        process = context.Process(target=_main, args=(ends, plan, programs, files), daemon=True)
        try:
            process.start()
        finally:
            for end in ends:
                end.close()
        return _Launched(process)

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        return self._plan.assignments

    def refresh(self, *, is_under_way: bool) -> bool:
        return False

    def _send_program(self, *, is_new_plan: bool) -> None:
        """Each launcher is started with it."""

    def close(self) -> None:
        self._at_exit.cancel()
        if not self._closed:
            super().close()


def _close(reference: weakref.ref[ContextExecutor]) -> None:
    if (executor := reference()) is not None:
        executor.close()


class _Launched:
    """What an executor needs of a `subprocess.Popen`."""

    def __init__(self, process: Any) -> None:
        self._process = process
        self.pid: int = process.pid
        self.returncode: int | None = None

    def send_signal(self, number: int) -> None:
        if self.returncode is None and self._process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int | None:
        if self.returncode is None:
            self._process.join()
            self.returncode = self._process.exitcode
        return self.returncode


class _Programs:
    def __init__(self, programs: list[Node] | bytes) -> None:
        self._programs = programs

    def __reduce__(self) -> tuple[Any, ...]:
        return _Programs, (bytes(ForkingPickler.dumps(self._programs)),)

    def opened(self) -> list[Node]:
        if isinstance(self._programs, bytes):
            self._programs = list(pickle.loads(self._programs))
        return self._programs


def _main(
    ends: list[Connection], plan: Plan, programs: _Programs, files: dict[int, int] | None
) -> None:
    os.setsid()  # Ctrl-C is for the trainer.
    lifeline, control, deliveries, memory = (os.dup(end.fileno()) for end in ends)
    for end in ends:
        end.close()
    files = offsets.of_open_files([]) if files is None else files
    launcher.launch(
        Channel(socket.socket(fileno=lifeline)),
        functools.partial(_as_a_process, files),
        control=control,
        deliveries=deliveries,
        memory=memory,
        given=(plan, programs.opened),
    )


def _as_a_process(files: dict[int, int], work: Callable[[], None]) -> Callable[[], None]:
    """The user's queues, locks and managers expect what `multiprocessing` does around a worker."""
    process: Any = multiprocessing.get_context("fork").Process(target=work, daemon=True)

    def run() -> None:
        offsets.make_private(files)
        process._bootstrap()
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]

    return run
