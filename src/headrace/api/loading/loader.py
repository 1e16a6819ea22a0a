"""The `Loader`: runs a dataset ahead of its consumer, and owns all that is mutable."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar

from headrace.api import plain
from headrace.api.checks.rank_risks import rank_risk
from headrace.api.loading import freshness
from headrace.api.loading.device_transfer import DeviceTransfer, TransferringIterator
from headrace.api.loading.freshness import Freshness
from headrace.api.loading.iterator import LoaderIterator
from headrace.api.loading.receiver import Receiver
from headrace.api.loading.turns import LOST_TO_A_STATE, LOST_TO_AN_OLDER, Turn, Turns
from headrace.checkpoint import format
from headrace.checkpoint.format import StateFormat
from headrace.checkpoint.resume_point import ResumePoint
from headrace.diagnosis import page, saving, trace
from headrace.diagnosis.consumption import Consumption
from headrace.diagnosis.observer import Observation
from headrace.diagnosis.stats import Stats
from headrace.executors.inline import InlineExecutor
from headrace.executors.process.executor import ProcessExecutor
from headrace.executors.ray import cluster
from headrace.executors.ray.cluster import connected_ray
from headrace.executors.threads import ThreadExecutor
from headrace.graph.access import is_generator
from headrace.graph.context import global_generators
from headrace.graph.context.run import PREPASS_EPOCH
from headrace.graph.interfaces import user_sources
from headrace.graph.node import Node, Recipe, numbered
from headrace.graph.state.columns import row
from headrace.graph.state.records import as_text
from headrace.graph.traits import look_at_sources
from headrace.protocol.executor import Assignment, Executor
from headrace.protocol.messages import Limits, Settings, Taken
from headrace.protocol.reports import Report
from headrace.scheduler.planning.prepasses import Passes
from headrace.support import modules, plugins
from headrace.support.arguments import byte_count, seconds, type_name, whole_number
from headrace.support.errors import PipelineError
from headrace.support.progress import Progress
from headrace.support.system import machine

T_co = TypeVar("T_co", covariant=True)

MOST_WORKERS = 1024
LONGEST_FILL_PAUSE = 0.05
CLOSING_PATIENCE = 0.5
STATS_PATIENCE = 3.0


class Loader(Generic[T_co]):
    """What `Dataset.prefetch` gives. Work starts at the first `iter` or `fill`.

    Each `iter` starts the next epoch on the same workers, which see your program as it is then. A
    look at one element does not count as an epoch. The elements are yours: writable, and never
    overwritten.

    >>> with hr.range(100).batch(10).prefetch(memory="1MB") as loader:
    ...     loader.fill()
    ...     loader.stats().buffered_elements
    10
    """

    batch_sampler = None
    """Code that finds a `sampler` expects this beside it."""

    _receiver_type = Receiver

    def __new__(cls, node: object = None, *_: Any, **__: Any) -> Self:
        # Ahead of `__init__`, which would only complain about a DataLoader's arguments.
        if not isinstance(node, Node):
            raise TypeError(
                f"A Loader is made by prefetch, but hr.Loader was called with {type_name(node)}. "
                "Write hr.source(data).batch(32).prefetch()."
            )
        return super().__new__(cls)

    def __init__(
        self,
        node: Node,
        size: int | None,
        *,
        memory: int | float | str | None,
        workers: int | None,
        mode: str,
        ordered: bool,
        to: Any,
        timeout: float | None,
    ) -> None:
        if isinstance(size, str):
            raise TypeError(
                f"prefetch's size counts elements, but got {size!r}. For bytes, write "
                f"prefetch(memory={size!r})."
            )
        if mode not in ("process", "thread", "ray"):
            raise ValueError(
                f'Expected "ray", "process" or "thread" as prefetch\'s mode, but got {mode!r}.'
            )
        self._recipe = node
        self._node = numbered(node)
        """Its sources keep the lengths that they had at the start of the epoch."""

        self._passes = Passes(self._node)
        self._size = None if size is None else whole_number(size, "prefetch's size", 1)
        self._memory = None if memory is None else byte_count(memory, "prefetch's memory")
        self._workers = None if workers is None else whole_number(workers, "prefetch's workers", 0)
        if (self._workers or 0) > MOST_WORKERS:
            raise ValueError(
                f"Expected at most {MOST_WORKERS} workers, but got {workers}. For many calls "
                "that wait on I/O, use map(fn, concurrency=...)."
            )
        if modules.imports.depth:
            self._workers = 0  # Its own workers would import this module too, and so on for ever.
        if mode == "thread" and self._workers != 0:
            _prepare_for_threads(node)
        self._mode = mode
        self._on_ray = mode == "ray" and self._workers != 0
        self._ordered = ordered
        self._transfer: DeviceTransfer | None = None
        if to is not None:
            self._transfer = plugins.load("targets").transfer_for(to)
        timeout = None if timeout is None else seconds(timeout, "prefetch's timeout")
        self._timeout = None if self._workers == 0 else timeout
        self._executor: Executor | None = None
        self._settings: Settings | None = None
        self._turns = Turns()
        self._reading = threading.RLock()
        self._freshness: Freshness | None = None
        self._jobs = itertools.count()
        self._loaded: tuple[Any, ...] | None = None
        self._format: StateFormat | None = None
        self._warned = False
        self._closed = False
        self._consumption = Consumption()
        self._assignments: dict[int, Assignment] = {}
        self._last_report = Report()

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or was read last.

        >>> with hr.range(3).prefetch(workers=0) as loader:
        ...     [(sum(loader), loader.epoch) for _ in range(2)]
        [(3, 0), (3, 1)]
        """
        return self._turns.origin.epoch

    @property
    def sampler(self) -> Any:
        """For training loops that announce each epoch to a sampler: it has `set_epoch`.

        >>> loader = hr.range(3).prefetch(workers=0)
        >>> loader.sampler.set_epoch(5)
        >>> loader.epoch
        5
        """
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, k: int) -> None:
        """Makes the next `iter` give epoch `k`: from a loaded state of it, or else from its start.

        >>> with hr.range(3).shuffle().prefetch(workers=0) as loader:
        ...     loader.set_epoch(5)
        ...     list(loader) == list(hr.range(3).shuffle().epoch(5))
        True
        """
        if (origin := self._turns.choose_epoch(whole_number(k, "the epoch", 0))) is not None:
            self._move_to(origin, follows=True)

    def state_dict(self) -> dict[str, Any]:
        """Where you are in the data, as JSON. It is cheap enough to call at every step.

        >>> squares = hr.range(5).map(lambda x: x * x)
        >>> with squares.prefetch() as loader:
        ...     first = next(iter(loader))
        ...     state = loader.state_dict()
        >>> with squares.prefetch() as loader:
        ...     loader.load_state_dict(state)
        ...     list(loader)
        [1, 4, 9, 16]
        """
        receiver = self._turns.receiver
        if self._format is None:
            if receiver is None:
                self._plan_for(self._turns.origin)
            self._format = self._format_of(self._node)
        if receiver is None:
            start = self._turns.origin
            return self._format.write(start, start.taken, as_text(start.state), list(start.skips))
        count, states, index = receiver.place()
        return self._format.write(
            receiver.start, count, as_text(row(states, index)), receiver.skips
        )

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        """Makes the next `iter` go on from a `state_dict()`, whatever workers had made it.

        A state that is damaged or from another pipeline raises `StateError`, and changes nothing.

        >>> first, second = (hr.range(5).prefetch(workers=0) for _ in range(2))
        >>> next(iter(first))
        0
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [1, 2, 3, 4]
        """
        origin = self._format_of(self._recipe).read(state)
        self._turns.forget_choices()
        self._move_to(origin, refusal=LOST_TO_A_STATE, follows=True)

    def __iter__(self) -> Iterator[T_co]:
        with self._aside():
            self._receiver_at_start()
            return self._iterator_of_a_turn()

    def _iterator_of_a_turn(self) -> Iterator[T_co]:
        if self._transfer is None:
            return LoaderIterator(self, self._turns.begin())
        return TransferringIterator(self, self._turns.begin(), self._transfer)

    def _aside(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a transfer's thread away from the receiver."""
        has_thread = self._transfer is not None and self._transfer.starts_on_a_thread
        return self._reading if has_thread else contextlib.nullcontext()

    def __len__(self) -> int:
        if not self._recipe.output.has_length:
            raise TypeError(
                "This loader reads a stream, whose length is not known ahead. "
                "A .cache() before prefetch would give it one."
            )
        receiver = self._turns.receiver
        if not self._node.output.endless and (receiver is None or receiver.ended):
            look_at_sources(self._node.output)
            self._run_prepasses(self._node, by_position=True)
        return plain.length(self._recipe)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        where = "closed" if self._closed else f"epoch {self.epoch}"
        return f"<Loader {plain.outline(self._node)}, {where}>"

    def fill(self) -> None:
        """Waits until the buffer is full or the data ends, with a progress bar on a terminal.

        >>> with hr.range(10).repeat().batch(4).prefetch(8) as loader:
        ...     loader.fill()
        ...     loader.stats().buffered_elements
        8
        """
        receiver = self._turns.receiver
        is_after_a_look = self._turns.was_a_look and not self._turns.is_being_read
        if receiver is None or receiver.ended or self._closed or is_after_a_look:
            receiver = self._receiver_at_start()
        # A second death may be an element's doing, which is dealt with at that element's place.
        if (lost := self._fill_once(receiver).lost) is not None and receiver.error is None:
            receiver.recover(lost, stacklevel=3)
            self._fill_once(receiver)

    def _fill_once(self, receiver: Receiver) -> Report:
        executor, pause = self._running_executor(), 0.001
        executor.request(receiver.taken())
        check = receiver.time_limit()
        with Progress("Filling the buffer", 1.0) as progress:
            while not (report := executor.report(filling=True, patience=self._timeout)).full:
                if check is not None:
                    check()
                if progress.is_due:
                    progress.show(*self._observe(report).fill_level())
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_FILL_PAUSE)
        return report

    def stats(self) -> Stats:
        """Each stage's counts and time, the buffer's fill, your wait, and a verdict on them.

        >>> with hr.range(100).filter(lambda x: x % 4 == 0).prefetch() as loader:
        ...     total = sum(loader)
        ...     [(stage.name, stage.elements_out) for stage in loader.stats().stages]
        [('range', 100), ('filter(<lambda>)', 25)]
        """
        return self._observation().stats()

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page: the verdict, the stages, and the buffer and stalls over time.

        >>> with hr.range(100).batch(10).prefetch(mode="thread") as loader:
        ...     batches = list(loader)
        >>> loader.report("report.html")
        """
        saving.save(page.page_of(self._observation(history=True)), path, "report.html")

    def trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the workers' latest steps, your stalls and the buffer's fill, for Perfetto.

        >>> with hr.range(100).batch(10).prefetch(mode="thread") as loader:
        ...     batches = list(loader)
        >>> loader.trace("trace.json")
        """
        saving.save(trace.trace_of(self._observation(history=True)), path, "trace.json")

    def close(self) -> None:
        """Ends the workers and frees the buffer. Dropping the loader does the same.

        >>> loader = hr.range(3).repeat().prefetch()
        >>> next(iter(loader))
        0
        >>> loader.close()
        >>> loader.stats().worker_pids
        ()
        """
        if self._closed:
            return
        self._closed = True
        if self._executor is not None:
            try:
                with contextlib.suppress(Exception):
                    report = self._executor.report(history=True, patience=CLOSING_PATIENCE)
                    self._last_report = report._replace(elements=0, nbytes=0, worker_pids=())
            finally:
                if self._turns.receiver is not None:
                    self._turns.receiver.abandon()
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Loader owns processes and cannot be pickled. Pickle its dataset instead."
        )

    def __getitems__(self, indices: object) -> NoReturn:
        """Only a `DataLoader` calls this, when it was given a loader as its dataset."""
        raise TypeError(
            "A DataLoader expected a dataset, but got a Loader, which takes the DataLoader's "
            "place. Iterate the Loader itself. For Hugging Face's Trainer, write: "
            "class Trainer(hr.TrainerMixin, transformers.Trainer)."
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            datasets = [*Recipe.__subclasses__(), *Recipe.__subclasses__()[0].__subclasses__()]
            if not name.startswith("_") and any(hasattr(dataset, name) for dataset in datasets):
                raise AttributeError(
                    f"A Loader has no {name}(), because prefetch comes last in a pipeline. "
                    f"Write dataset.{name}(...).prefetch(...)."
                )
            raise AttributeError(f"'Loader' object has no attribute {name!r}", name=name, obj=self)

    def _move_to(
        self, origin: ResumePoint, *, refusal: str | None = None, follows: bool = False
    ) -> None:
        turns = self._turns
        with self._aside():  # The thread finds its turn over afterwards.
            turns.interrupt(refusal=refusal, follows=follows)
        if not (origin.is_loaded or origin.before) and origin is not turns.origin:
            streams = filter(is_generator, user_sources(self._node))
            if any(hasattr(source.dataset, "state_dict") for source in streams):
                origin = turns.following(origin)
        if (old := turns.receiver) is not None:
            self._consumption.earlier_elements += old.place()[0] - old.start.taken
            turns.receiver = None
            old.abandon()
        turns.origin, self._format = origin, None

    def _receiver_at_start(self) -> Receiver:
        """For a new pass: the current job if nothing has come of it yet, and else a new one."""
        executor, turns = self._running_executor(), self._turns
        if not self._warned:
            self._warned = True
            if risk := rank_risk(self._node):
                warnings.warn(risk, stacklevel=3)
        old, origin = turns.receiver, turns.next_origin()
        if old is not None and origin is turns.origin is old.start and not (old.ended or old.error):
            turns.interrupt()
            if not turns.taken or old.rewind():
                is_as_loaded = self._loaded == self._plan_for(origin)
                if is_as_loaded and not executor.refresh(is_under_way=True):
                    return old
        self._move_to(origin)
        return self._begin_at(turns.origin)

    def _begin_at(self, start: ResumePoint) -> Receiver:
        executor, turns = self._running_executor(), self._turns
        if not (self._ordered or self._workers == 0 or start.reordered):
            reordered = start._replace(reordered=True)
            turns.origin, start = reordered if start is turns.origin else turns.origin, reordered
        if self._loaded == (wanted := self._plan_for(start)):
            executor.refresh(is_under_way=False)
        else:
            self._loaded = None
            self._run_prepasses(self._node, by_position=False)
            self._assignments = executor.load(
                format.resumed(self._node, start), ordered=self._ordered
            )
            self._loaded = wanted
        self._freshness, self._format = None, None
        if self._size is None and self._workers != 0 and freshness.reads_shared(self._node):
            self._freshness = freshness.Freshness(
                self._node, self._resolved_settings().most_workers
            )
        turns.receiver = self._receiver_type(
            executor,
            self._jobs,
            start,
            self._consumption,
            self._timeout,
            skipping=format.skipping_stages(self._node),
            freshness=self._freshness,
            keeps_first=any(map(is_generator, self._node.walk())),
        )
        return turns.receiver

    def _plan_for(self, start: ResumePoint) -> tuple[Any, ...]:
        """All that a plan depends on. From now on, the sources keep their present lengths."""
        lengths = [source.hold_length() for source in user_sources(self._node)]
        return (
            start.offset,
            start.reordered,
            start.mixed,
            lengths,
            look_at_sources(self._node.output),
        )

    def _give_back(self, turn: Turn) -> Receiver:
        """To an iterator that is read again after the loader has moved."""
        self._turns.check(turn)
        if turn.place is None:
            self._turns.interrupt(refusal=LOST_TO_AN_OLDER)
            receiver = self._receiver_at_start()
        else:
            self._move_to(turn.origin, refusal=LOST_TO_AN_OLDER)
            receiver = self._begin_at(turn.place)
        self._turns.resume(turn)
        return receiver

    def _format_of(self, root: Node) -> StateFormat:
        for node in root.walk():
            if not node.inputs and not self._closed:
                self._run_prepasses(node, by_position=False)  # for the source's length
        return StateFormat(root)

    def _run_prepasses(self, root: Node, *, by_position: bool) -> None:
        for prepass, made in self._passes.needed_by(root, by_position=by_position):
            executor, self._loaded = self._running_executor(), None
            made.assignments.update(executor.load(made.node, ordered=True))
            receiver = Receiver(
                executor, self._jobs, ResumePoint(PREPASS_EPOCH), Consumption(), self._timeout
            )
            with self._consumption.preparing():
                prepass.complete(receiver.blocks())

    def _running_executor(self) -> Executor:
        if self._closed:
            raise PipelineError("This loader is closed. Call prefetch() again for a new one.")
        if self._executor is None:
            self._executor = self._start_executor()
            self._finalizer = weakref.finalize(self, _close, self._executor, os.getpid())
        return self._executor

    def _start_executor(self) -> Executor:
        return _executor_for(self._resolved_settings(), self._mode)

    def _limits(self) -> Limits:
        host = cluster if self._on_ray else machine
        return Limits(host.usable_cores(), host.default_memory())

    def _resolved_settings(self) -> Settings:
        if self._settings is None:
            limits = self._limits()
            self._settings = Settings(
                self._size,
                self._memory or limits.memory,
                adaptive=self._size is None and self._memory is None,
                workers=self._workers,
                most_workers=self._workers or limits.cores,
                sharing=machine.sharing(memory=self._memory is None, cores=not self._on_ray),
            )
        return self._settings

    def _observation(self, *, history: bool = False) -> Observation:
        consumption = self._consumption.as_of_now()  # what follows is none of the consumer's time
        if self._executor is not None and not self._closed:
            # A serial stage may be stuck, which is just when someone asks.
            patience = STATS_PATIENCE if self._consumption.first_asked else None
            self._last_report = self._executor.report(history=history, patience=patience)
        return self._observe(self._last_report)._replace(consumption=consumption)

    def _taken_in_epoch(self) -> int:
        receiver = self._turns.receiver
        return receiver.place()[0] if receiver else self._turns.origin.taken

    def _taken_in_all(self) -> int:
        receiver = self._turns.receiver
        current = receiver.place()[0] - receiver.start.taken if receiver else 0
        return self._consumption.earlier_elements + current

    def _observe(self, report: Report) -> Observation:
        receiver, phase = self._turns.receiver, None
        if self._closed:
            phase = "The loader is closed."
        elif self._workers == 0:
            phase = "With workers=0 nothing is made ahead."
        elif receiver is None:
            phase = "Work starts at the next iter() or fill()."
        elif self._freshness is not None and report.full and not report.ended:
            phase = (
                f"The buffer is kept to {self._freshness.size:,} elements, since functions read a "
                "Shared, whose updates a deeper one would delay. For more, pass a size."
            )
        settings = self._resolved_settings()
        try:
            limits = self._limits()
        except PipelineError:  # The connection to Ray has ended since.
            limits = Limits(settings.most_workers, settings.memory)
        return Observation(
            self._node,
            self._assignments,
            self._passes.made,
            settings,
            self._mode,
            limits,
            report,
            self._consumption,
            receiver.taken() if receiver else Taken(0, report.elements, report.nbytes, 0),
            taken_in_epoch=self._taken_in_epoch(),
            taken_in_all=self._taken_in_all(),
            phase=phase,
        )


def _prepare_for_threads(pipeline: Node) -> None:
    for node in pipeline.walk():
        if node.traits.seeds_globals:
            raise ValueError(global_generators.no_threads(node.name, 'prefetch has mode="thread"'))
    global_generators.thread_mode_is_used = True


def _executor_for(settings: Settings, mode: str) -> Executor:
    if settings.workers != 0 and mode == "process":
        return ProcessExecutor(settings)
    if settings.workers != 0 and mode == "ray":
        connected_ray()
        from headrace.executors.ray.executor import RayExecutor

        return RayExecutor(settings)
    return InlineExecutor() if settings.workers == 0 else ThreadExecutor(settings)


def _close(executor: Executor, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the trainer must leave the workers alone
        executor.close()
