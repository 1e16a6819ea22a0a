"""Puts the coordinator's report and the loader's own figures together."""

from typing import NamedTuple

from headrace.diagnosis.consumption import Consumption
from headrace.diagnosis.facts import Facts, PixelWork, Work
from headrace.diagnosis.paces import without_waits
from headrace.diagnosis.stats import StageStats, Stats
from headrace.diagnosis.verdict import judge
from headrace.graph.access import is_read_by_position
from headrace.graph.context.scope import IDLE
from headrace.graph.node import Node
from headrace.graph.traits import Role
from headrace.protocol.executor import Assignment
from headrace.protocol.messages import Limits, Settings, Taken
from headrace.protocol.reports import Report
from headrace.scheduler.planning.prepasses import Pass
from headrace.support.wording import format_bytes
from headrace.worker import metering

_INLINE = Assignment(0, 1, in_pool=True)


class Observation(NamedTuple):
    node: Node
    """With its stages numbered."""

    assignments: dict[int, Assignment]
    passes: list[Pass]
    settings: Settings
    mode: str
    limits: Limits
    report: Report
    consumption: Consumption
    taken: Taken
    """Of the current job."""

    taken_in_epoch: int
    taken_in_all: int
    phase: str | None
    """In place of the buffer's state, where there is no buffer."""

    lag: int | None

    @property
    def buffered(self) -> tuple[int, int]:
        report, taken = self.report, self.taken
        return max(0, report.elements - taken.elements), max(0, report.nbytes - taken.nbytes)

    def fill_level(self) -> tuple[float, str]:
        """The share of the nearest bound that the buffer has reached, and its contents in words."""
        (elements, nbytes), bounds = self.buffered, [self.settings.size]
        if is_read_by_position(self.node):
            bounds.append(self.node.length() - self.taken_in_epoch)
        shares = [nbytes / self.settings.memory, *(elements / bound for bound in bounds if bound)]
        return max(shares), f"{elements:,} elements, {format_bytes(nbytes)}"

    def stats(self) -> Stats:
        facts, report, settings = self._facts(), self.report, self.settings
        verdict = judge(facts)
        all_seconds = sum(work.seconds for work in facts.stages) or 1.0
        stages = tuple(
            StageStats(
                name=work.node.name,
                elements_in=work.elements_in,
                elements_out=work.elements_out,
                seconds=work.seconds,
                share=work.seconds / all_seconds,
            )
            for work in facts.stages
        )
        return Stats(
            stages=stages,
            bottleneck=verdict.bottleneck and stages[facts.stages.index(verdict.bottleneck)],
            slow_side=verdict.slow_side,
            verdict=verdict.text,
            advice=verdict.advice,
            buffered_elements=self.buffered[0],
            buffered_bytes=self.buffered[1],
            size_limit=settings.size,
            memory_limit=report.memory or settings.memory,
            depth=report.depth,
            buffer_state=self.phase or self._buffer_state(),
            taken_elements=self.taken_in_epoch,
            wait_seconds=self.consumption.wait_seconds + self.consumption.preparing_seconds,
            wait_share=facts.wait_share,
            skipped=report.skipped,
            skipped_errors=report.totals.errors,
            lag=self.lag,
            workers=report.workers,
            worker_pids=report.worker_pids,
        )

    def _facts(self) -> Facts:
        report, consumption = self.report, self.consumption
        starting = max(0.0, report.ready_at - (consumption.first_asked or report.ready_at))
        opening = consumption.opening_seconds + consumption.preparing_seconds
        last = (self.passes[-1].node if self.passes else self.node).number
        rows = metering.by_stage(report.meter, last + 1)
        return Facts(
            stages=without_waits(self._work(rows), report.totals),
            waits=report.totals.waits,
            pixels=PixelWork(*rows[:, metering.IMAGES :].sum(axis=0).tolist()),
            mode=self.mode,
            workers=0 if self.settings.workers == 0 else max(1, report.workers),
            workers_are_fixed=self.settings.workers is not None,
            cores=self.limits.cores,
            available_memory=self.limits.memory + self.buffered[1],
            element_bytes=report.element_bytes,
            buffer_elements=report.most_buffered,
            taken=self.taken_in_all,
            consumer_seconds=max(0.0, consumption.seconds - consumption.wait_seconds),
            opening_seconds=max(0.0, opening - starting),
            preparing_seconds=consumption.preparing_seconds,
            first_seconds=consumption.first_seconds(report.ready_at),
            turnover_seconds=consumption.turnover_seconds,
            unpacking_seconds=consumption.unpacking_seconds,
            is_full=report.full,
            stall_seconds=consumption.wait_seconds - consumption.opening_seconds,
            stalls=[stall[:2] for stall in list(consumption.stalls) if not stall[2]],
        )

    def _work(self, rows: metering.Table) -> list[Work]:
        """A cache's input shows before the pipeline. Any other pass counts for its own stage."""
        stages, once = [], rows[:, metering.SECONDS] * 0
        for owner, node, assignments in self.passes:
            if owner.traits.role is Role.CACHE:
                stages += [self._of_stage(each, rows, assignments, 1.0) for each in node.walk()]
            elif owner.number != IDLE:
                numbers = [each.number for each in node.walk()]
                once[owner.number] += rows[numbers, metering.SECONDS].sum()
        rows[:, metering.SECONDS] += once
        for node in self.node.walk():
            share = once[node.number] / max(1e-9, rows[node.number, metering.SECONDS])
            stages.append(self._of_stage(node, rows, self.assignments, share))
        return stages

    def _of_stage(
        self, node: Node, rows: metering.Table, assignments: dict[int, Assignment], once: float
    ) -> Work:
        assignment = assignments.get(node.number, _INLINE)
        made, seconds, blocked = rows[node.number, : metering.BLOCKED + 1].tolist()
        taken = sum(int(rows[parent.number, metering.ELEMENTS]) for parent in node.inputs)
        width = (
            node.traits.concurrency
            if node.traits.concurrency > 1
            else min(assignment.most, self.report.workers)
        )
        return Work(
            node, assignment, taken, int(made), seconds, blocked, max(1, width), float(once)
        )

    def _buffer_state(self) -> str:
        report, size = self.report, self.settings.size
        if report.ended and not self.buffered[0]:
            return "This epoch is over."
        if report.ended:
            return "All the rest of this epoch is in the buffer."
        if not report.full:
            return "The buffer is filling."
        if report.memory and report.memory < min(self.settings.memory, 2 * self.buffered[1]):
            return "The buffer is full: other loaders or programs need the rest of the memory."
        if self.settings.adaptive:
            return 'The buffer is at a depth that grows after stalls. For more, pass memory="4GB".'
        at_size = size is not None and 2 * self.buffered[0] >= size
        return f"The buffer is full: it has reached its {'size' if at_size else 'memory'}."
