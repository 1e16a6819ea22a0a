"""The driver: all that is mutable in a loader, behind its public methods.

    Turns --(where a pass starts)--> Driver --(pre-passes, plan, Begin)--> Executor
                                        '--> a Receiver for each pass --> iterators

It starts the executor at first need, and ends it when it is closed or dropped. The loader and its
iterators all hold it, so the workers live for as long as any of them does.

A plan is loaded anew only if something that it depends on has changed. Otherwise a new pass only
has the executor send what has changed in the user's program.
"""

import contextlib
import functools
import itertools
import os
import threading
import warnings
import weakref
from typing import Any

from headrace.api.checks.rank_risks import rank_risk
from headrace.api.loading import freshness
from headrace.api.loading.freshness import Freshness
from headrace.api.loading.options import PrefetchOptions
from headrace.api.loading.receiver import Receiver
from headrace.api.loading.rounds import Rounds
from headrace.api.loading.turns import LOST_TO_AN_OLDER, Turn, Turns
from headrace.checkpoint.format import StateFormat, resumed, skipping_stages
from headrace.checkpoint.resume_point import ResumePoint
from headrace.diagnosis.consumption import Consumption
from headrace.diagnosis.observer import Observation
from headrace.graph.access import is_generator
from headrace.graph.context.run import PREPASS_EPOCH
from headrace.graph.interfaces import Acting, user_sources
from headrace.graph.node import Node, numbered
from headrace.graph.traits import look_at_sources
from headrace.protocol.executor import Assignment, Executor
from headrace.protocol.messages import Limits, Settings, Taken
from headrace.protocol.reports import Report
from headrace.scheduler.planning.prepasses import Passes
from headrace.support.errors import PipelineError

CLOSING_PATIENCE = 0.5
STATS_PATIENCE = 3.0

MOST_FREE_ACTORS = 32
"""Beyond so many, and beyond the cores, actors share workers unless the user says otherwise."""


class Driver:
    def __init__(self, recipe: Node, options: PrefetchOptions) -> None:
        self.options = options
        self.node = numbered(recipe)
        """Its sources keep the lengths that they had at the start of the epoch."""

        self.turns = Turns()
        self.consumption = Consumption()
        self.last_report = Report()
        self.executor: Executor | None = None
        self.jobs = itertools.count()
        self.is_closed = False
        self.reading = threading.RLock()
        """It is held by whichever thread takes from the receiver."""

        self.aside: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """It is `reading` if a device transfer has a thread, which must then be kept away."""

        self._prepasses = Passes(self.node)
        self._assignments: dict[int, Assignment] = {}
        self._loaded: tuple[Any, ...] | None = None
        self._freshness: Freshness | None = None
        self._format: StateFormat | None = None
        self.warns_of_ranks = True

    @functools.cached_property
    def settings(self) -> Settings:
        """Actors that run free get a worker each, so that none has to wait for a slow one."""
        actors = (node for node in self.node.walk() if isinstance(node, Acting))
        free = sum(node.count for node in actors if node.lag is None)
        if free and self.options.workers is None and not self.options.is_on_ray:
            cores = self.options.limits().cores
            return self.options._replace(workers=max(cores, min(free, MOST_FREE_ACTORS))).settings()
        return self.options.settings()

    @property
    def _has_actors(self) -> bool:
        return self.node.output.live and any(isinstance(each, Acting) for each in self.node.walk())

    def running_executor(self) -> Executor:
        if self.is_closed:
            raise PipelineError("This loader is closed. Call prefetch() again for a new one.")
        if self.executor is None:
            self.executor = self._start_executor()
            self._finalizer = weakref.finalize(self, _close, self.executor, os.getpid())
        return self.executor

    def _start_executor(self) -> Executor:
        return self.options.start_executor(self.settings)

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        if self.executor is not None:
            try:
                with contextlib.suppress(Exception):
                    report = self.executor.report(history=True, patience=CLOSING_PATIENCE)
                    self.last_report = report._replace(elements=0, nbytes=0, worker_pids=())
            finally:
                if self.turns.receiver is not None:
                    self.turns.receiver.abandon()
                self._finalizer()

    # Passes.

    def move_to(
        self, origin: ResumePoint, *, refusal: str | None = None, follows: bool = False
    ) -> None:
        """Gives up the current pass. `refusal` and `follows` are as for `Turns.interrupt`."""
        turns = self.turns
        with self.aside:  # The thread finds its turn over afterwards.
            turns.interrupt(refusal=refusal, follows=follows)
        if not (origin.is_loaded or origin.before) and origin is not turns.origin:
            streams = (each.dataset for each in user_sources(self.node) if not each.output.indexed)
            if any(hasattr(dataset, "state_dict") for dataset in streams):
                origin = turns.following(origin)
        if (old := turns.receiver) is not None:
            self.consumption.earlier_elements += old.count - old.start.taken
            turns.receiver = None
            old.abandon()
        turns.origin, self._format = origin, None

    def receiver_at_start(self) -> Receiver:
        """For a new pass: the current job if nothing has come of it yet, and else a new one."""
        executor, turns = self.running_executor(), self.turns
        if self.warns_of_ranks:
            self.warns_of_ranks = False
            if risk := rank_risk(self.node):
                warnings.warn(risk, stacklevel=3)
        old, origin = turns.receiver, turns.next_origin()
        if old is not None and origin is turns.origin is old.start and not (old.ended or old.error):
            turns.interrupt()
            if not turns.taken or old.rewind():
                is_as_loaded = self._loaded == self._plan_for(origin)
                if is_as_loaded and not executor.refresh(is_under_way=True):
                    return old
        self.move_to(origin)
        return self.begin_at(turns.origin)

    def begin_at(self, start: ResumePoint) -> Receiver:
        executor, turns, options = self.running_executor(), self.turns, self.options
        if not (options.ordered or options.is_inline or start.reordered):
            reordered = start._replace(reordered=True)
            turns.origin, start = reordered if start is turns.origin else turns.origin, reordered
        if self._loaded == (wanted := self._plan_for(start)):
            executor.refresh(is_under_way=False)
        else:
            self._loaded = None
            self.run_prepasses(self.node, by_position=False)
            self._assignments = executor.load(resumed(self.node, start), ordered=options.ordered)
            self._loaded = wanted
        self._freshness, self._format = None, None
        if options.size is None and not options.is_inline and freshness.reads_shared(self.node):
            self._freshness = Freshness(self.node, self.settings.most_workers)
        turns.receiver = Receiver(
            executor,
            self.jobs,
            start,
            self.consumption,
            options.timeout,
            skipping=skipping_stages(self.node),
            freshness=self._freshness,
            keeps_first=any(map(is_generator, self.node.walk())),
            rounds=Rounds(self.node, executor) if self._has_actors else None,
        )
        return turns.receiver

    def _plan_for(self, start: ResumePoint) -> tuple[Any, ...]:
        """All that a plan depends on. From now on, the sources keep their present lengths."""
        lengths = [source.hold_length() for source in user_sources(self.node)]
        recounts = look_at_sources(self.node.output)
        return start.offset, start.reordered, start.mixed, lengths, recounts

    def give_back(self, turn: Turn) -> Receiver:
        """The receiver for an iterator that is read again after the loader has moved."""
        if turn.refusal is not None:
            raise PipelineError(turn.refusal)
        if turn.point is None:
            self.turns.interrupt(refusal=LOST_TO_AN_OLDER)
            receiver = self.receiver_at_start()
        else:
            self.move_to(turn.origin, refusal=LOST_TO_AN_OLDER)
            receiver = self.begin_at(turn.point)
        self.turns.resume(turn)
        return receiver

    def run_prepasses(self, root: Node, *, by_position: bool) -> None:
        """Each is a job of its own on the workers."""
        for prepass, made in self._prepasses.needed_by(root, by_position=by_position):
            executor, self._loaded = self.running_executor(), None
            made.assignments.update(executor.load(made.node, ordered=True))
            start, timeout = ResumePoint(PREPASS_EPOCH), self.options.timeout
            receiver = Receiver(executor, self.jobs, start, Consumption(), timeout)
            with self.consumption.preparing():
                prepass.complete(receiver.blocks())

    # States.

    def state_dict(self) -> dict[str, Any]:
        receiver, start = self.turns.receiver, self.turns.origin
        if self._format is None:
            if receiver is None:
                self._plan_for(start)
            self._format = self.format_of(self.node)
        if receiver is None:
            return self._format.write(start, start.position, start.skips)
        return self._format.write(receiver.start, receiver.position(), receiver.skips)

    def format_of(self, root: Node) -> StateFormat:
        for node in root.walk():
            if not node.inputs and not self.is_closed:
                self.run_prepasses(node, by_position=False)  # A state has each source's length.
        return StateFormat(root)

    # Statistics.

    @property
    def taken_in_epoch(self) -> int:
        return self.turns.receiver.count if self.turns.receiver else self.turns.origin.taken

    @property
    def taken_in_all(self) -> int:
        receiver = self.turns.receiver
        current = receiver.count - receiver.start.taken if receiver else 0
        return self.consumption.earlier_elements + current

    def observation(self, *, history: bool = False) -> Observation:
        consumption = self.consumption.as_of_now()  # What follows is none of the consumer's time.
        if self.executor is not None and not self.is_closed:
            # A serial stage may be stuck, which is just when someone asks.
            patience = STATS_PATIENCE if self.consumption.first_asked else None
            self.last_report = self.executor.report(history=history, patience=patience)
        return self.observe(self.last_report)._replace(consumption=consumption)

    def observe(self, report: Report) -> Observation:
        receiver, settings = self.turns.receiver, self.settings
        try:
            limits = self.options.limits()
        except PipelineError:  # The connection to Ray has ended since.
            limits = Limits(settings.most_workers, settings.memory)
        return Observation(
            self.node,
            self._assignments,
            self._prepasses.made,
            settings,
            self.options.mode,
            limits,
            report,
            self.consumption,
            receiver.taken() if receiver else Taken(0, report.elements, report.nbytes, 0),
            taken_in_epoch=self.taken_in_epoch,
            taken_in_all=self.taken_in_all,
            phase=self._phase(report),
            lag=receiver.rounds.lag if receiver and receiver.rounds else None,
        )

    def _phase(self, report: Report) -> str | None:
        if self.is_closed:
            return "The loader is closed."
        if self.options.is_inline:
            return "With workers=0 nothing is made ahead."
        if self.turns.receiver is None:
            return "Work starts at the next iter() or fill()."
        if report.is_at_lag:
            return "The actors are as far ahead as their lag allows, and wait for policy.set()."
        if self._freshness is not None and report.full and not report.ended:
            return (
                f"The buffer is kept to {self._freshness.size:,} elements, since functions read a "
                "Shared or a Replay, whose updates a deeper one would delay. For more, pass a size."
            )
        return None


def _close(executor: Executor, owner: int) -> None:
    if os.getpid() == owner:  # A forked copy of the trainer must leave the workers alone.
        executor.close()
