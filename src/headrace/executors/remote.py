"""What the executors have in common whose coordinator runs in another process.

They send the user's program along with each plan, and send it again whenever it has changed. After
a death they replace all their processes, and their reports go on from the totals so far.

The planner and the sender are imported at first use. By then the workers' interpreter is starting
too, so the two overlap, and the first batch comes sooner.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from headrace.graph.node import Node
from headrace.protocol.executor import Assignment
from headrace.protocol.messages import Settings
from headrace.protocol.reports import Report

if TYPE_CHECKING:
    from headrace.executors.program.sender import Sender

# A coordinator that does not answer within this time loses its totals at a restart.
LAST_REPORT_SECONDS = 1.0


class RemoteExecutor:
    def __init__(self, settings: Settings, *, on_other_machines: bool) -> None:
        self._settings = settings
        self._on_other_machines = on_other_machines
        self._last_report = Report(full=False, starting=True)
        self._before = Report()
        """The last report of the processes before the latest restart."""

        self._closed = False

    @functools.cached_property
    def _sender(self) -> Sender:
        from headrace.executors.program.sender import Sender

        return Sender(remote=self._on_other_machines, most_workers=self._settings.most_workers)

    def load(self, node: Node, *, ordered: bool) -> dict[int, Assignment]:
        from headrace.scheduler.planning.planner import make_plan

        self._check()
        plan = make_plan(node, self._settings.most_workers, ordered=ordered)
        self._sender.choose(plan, node)
        self._sender.update()
        self._send_program(is_new_plan=True)
        return plan.assignments

    def refresh(self, *, is_under_way: bool) -> bool:
        self._check()
        if changed := self._sender.update(only_essentials=is_under_way):
            self._send_program(is_new_plan=False)
        return changed

    def restart(self) -> None:
        self._before = self.report(history=True, patience=LAST_REPORT_SECONDS)
        self._last_report = self._before._replace(
            number=0, elements=0, nbytes=0, full=False, lost=None, starting=True
        )
        self._stop()
        self._start()
        self._send_program(is_new_plan=True)

    def close(self) -> None:
        self._closed = True
        vars(self).pop("_sender", None)  # That frees the program's files.
        self._stop()

    def report(
        self, *, filling: bool = False, history: bool = False, patience: float | None = None
    ) -> Report:
        raise NotImplementedError

    def _check(self) -> None:
        """Raises if this process cannot use the executor."""
        raise NotImplementedError

    def _start(self) -> None:
        raise NotImplementedError

    def _stop(self) -> None:
        raise NotImplementedError

    def _send_program(self, *, is_new_plan: bool) -> None:
        """Sends the sender's latest shipment, if there is one."""
        raise NotImplementedError
