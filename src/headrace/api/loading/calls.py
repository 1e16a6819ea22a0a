"""A loader whose work the trainer hands in, one call at a time, each for a worker that it names.

    submit(call) --> coordinator --> that worker runs the stages --> the loader's iterator

It has a loader's transport, statistics, timeout and recovery, but no source: the caller decides
what comes next, and when all is over. A worker runs its calls in the order of their submission.
After a death, all processes are new, and the caller is asked for the calls that it still awaits.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from headrace.api.loading.device_transfer import DeviceTransfer, iterator_for
from headrace.api.loading.driver import Driver
from headrace.api.loading.loader import Loader
from headrace.api.loading.options import PrefetchOptions
from headrace.checkpoint.resume_point import ResumePoint
from headrace.data.blocks import Block, Rows
from headrace.data.keys import counted_keys
from headrace.executors.inline import InlineExecutor
from headrace.executors.process.forked import ContextExecutor
from headrace.graph.access import Splittable
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.graph.state.cursor import START, Cursor
from headrace.protocol.executor import Executor
from headrace.protocol.messages import Call, Submit
from headrace.protocol.reports import Report
from headrace.scheduler.planning.planner import plan_for_calls

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

Stages = dict[str, Callable[[Any], Any]]
"""By name. The first is given a call's argument, and each other one the result before it."""


class _CallStage(Splittable):
    inputs: tuple[_CallStage, ...]

    def __init__(self, name: str, function: Callable[[Any], Any], *inputs: Node) -> None:
        super().__init__(name, *inputs)
        self._function = function
        self.waiting: deque[Call] = deque()
        """The calls of a loader that has no workers."""

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if self.inputs:
            [split] = (block.rows().pop() for block in self.inputs[0].read_split(split, run))
        # Only the block may hold the result, or its arrays would have to be copied.
        block, split = Rows([self._function(split)], counted_keys(0, 1)), None
        yield block

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        cursor.state = None
        while True:
            yield from self.read_split(self.waiting.popleft().argument, run)


class _CallDriver(Driver):
    def __init__(
        self,
        node: Node,
        options: PrefetchOptions,
        context: BaseContext,
        holders: list[Any],
        ordered: bool,
    ) -> None:
        super().__init__(node, options)
        self._context, self._holders, self._in_order = context, holders, ordered

    def _start_executor(self) -> Executor:
        if self.options.is_inline:
            return InlineExecutor(self.last_report)
        plan = plan_for_calls(self.node, self.settings.most_workers, ordered=self._in_order)
        before = self.last_report if self.last_report.meter else Report()
        return ContextExecutor(self.settings, plan, self._context, self._holders, before)


class CallLoader(Loader[Any]):
    """`context` starts its processes. `holders` may have files open that workers will read."""

    def __new__(cls, *_: Any, **__: Any) -> CallLoader:
        return object.__new__(cls)

    def __init__(
        self,
        stages: Stages,
        *,
        workers: int,
        window: int,
        ordered: bool,
        timeout: float | None,
        transfer: DeviceTransfer,
        context: BaseContext,
        holders: Iterable[Any],
    ) -> None:
        inputs: list[_CallStage] = []
        for name, function in stages.items():
            inputs = [_CallStage(name, function, *inputs)]
        options = PrefetchOptions.checked(
            window, memory=None, workers=workers, mode="process", ordered=True, timeout=timeout
        )
        self._recipe, self._waiting, self._transfer = inputs[0], inputs[0].waiting, transfer
        self._driver = _CallDriver(inputs[0], options, context, list(holders), ordered)
        if transfer.starts_on_a_thread:
            self._driver.aside = self._driver.reading

    def go_on_from(self, earlier: CallLoader) -> None:
        """Its statistics then cover the work of that one too."""
        consumption = self._driver.consumption = copy.deepcopy(earlier._driver.consumption)
        consumption.end()
        consumption.earlier_elements = earlier._driver.taken_in_all
        self._driver.last_report = earlier._driver.last_report

    def begin(self, epoch: int, on_restart: Callable[[], None]) -> Iterator[Any]:
        """Drops all earlier calls. The iterator gives a result for each one from now on."""
        driver = self._driver
        driver.move_to(ResumePoint(epoch))
        self._waiting.clear()
        driver.begin_at(driver.turns.origin).on_restart = on_restart
        return iterator_for(driver, self._transfer)

    def submit(self, calls: list[Call]) -> None:
        receiver = self._driver.turns.receiver
        if self._driver.options.is_inline:
            self._waiting += calls
        elif calls and receiver is not None:
            self._driver.running_executor().request(Submit(receiver.job, calls))

    def end(self) -> None:
        """The time until the next `begin` is none of the consumer's."""
        self._driver.consumption.end()
