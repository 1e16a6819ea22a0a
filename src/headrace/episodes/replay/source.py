"""`Replay.steps`: samples from a ring as an endless dataset.

It is read by position, so that all workers share it and `batch` gets whole columns. But a position
only counts: each read draws anew from what the ring holds then.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Columns, Rows
from headrace.data.keys import Positions, hash_ints, source_keys
from headrace.episodes.columns import frozen
from headrace.episodes.replay.drawing import LABELS, Sample, Sampler
from headrace.episodes.replay.ring import Ring
from headrace.graph.access import ElementWise, RandomAccess
from headrace.graph.context import waits
from headrace.graph.context.run import Run
from headrace.graph.context.scope import giving_up_turn
from headrace.graph.node import ENDLESS, Node
from headrace.operators.mixing.labelling import Labelling, labelling_source
from headrace.support.errors import PipelineError

NO_ID = -1

POLL_SECONDS = 0.005
PATIENCE_SECONDS = 10.0
"""A wait is reported after so long with no new step, and again at twice that time."""


class ReplaySteps(Labelling, RandomAccess):
    def __init__(self, sampler: Sampler, minimum: int) -> None:
        super().__init__("replay")
        self.output = self.output._replace(
            endless=True, live=True, sharded=True, epoch_dependent=self.name
        )
        self._sampler, self._minimum = sampler, minimum
        self.has_labels = sampler.ring.options.priority is not None

    def length(self) -> int:
        return ENDLESS

    def made_from(self) -> object:
        return self._sampler.ring, self._sampler.offsets

    def alike(self, other: Node) -> Node:
        source = labelling_source(other)
        if source is None:
            return NoLabels(other, self._sampler.ring)
        if isinstance(source, ReplaySteps) and source._sampler.ring is self._sampler.ring:
            return other
        raise PipelineError(
            "hr.mix got the steps of two Replays with priorities, whose ids could not be told "
            "apart for update. Give only one a priority, or mark the samples of each in a map."
        )

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        while len(positions):
            # After a restart of the whole program, the ring's own count may be at 0 again.
            salt = hash_ints(run.epoch, int(positions[0]))
            values, valid = self._drawn(len(positions), salt, run) or self._awaited(
                len(positions), salt, run
            )
            count = len(next(iter(valid.values())))
            part, positions = positions[:count], positions[count:]
            # They are read-only as those of `hr.steps` are, or a mix would join the two by row.
            values = {path: frozen(array) for path, array in values.items()}
            yield Columns.from_tree((values, valid), source_keys(part))

    def _drawn(self, most: int, salt: int, run: Run) -> Sample | None:
        request = self._sampler.request()
        if request is None or len(self._sampler.ring) < self._minimum:
            return None
        fitting = max(1, run.block_bytes // (request.sample_bytes + 1))
        return self._sampler.draw(min(most, run.whole_wants(fitting)), salt)

    def _awaited(self, most: int, salt: int, run: Run) -> Sample:
        ring = self._sampler.ring
        span, since, patience = ring.native.span(), time.monotonic(), PATIENCE_SECONDS
        while (sample := self._drawn(most, salt, run)) is None:
            if not ring.has_other_users():
                raise PipelineError(
                    f"replay.steps would wait for ever: {self._lack()}, and no other thread or "
                    "process can add any. Add steps before you take the first sample."
                )
            if span != (now := ring.native.span()):
                span, since = now, time.monotonic()
            if time.monotonic() - since > patience:
                logging.getLogger("headrace").warning(
                    f"replay.steps is waiting: {self._lack()}, and none has come for {patience:g} "
                    "seconds. If the loop that reads it also adds them, it has to add them first."
                )
                patience *= 2
            with run.scope.idling(), giving_up_turn():
                waits.wait(POLL_SECONDS)
        return sample

    def _lack(self) -> str:
        if (held := len(self._sampler.ring)) < self._minimum:
            return f"the Replay holds {held:,} steps of minimum={self._minimum:,}"
        return f"{self._sampler.why_none()}, so it needs more steps"


class NoLabels(ElementWise):
    """For the samples that are mixed with a ring's, so that both stack into one batch.

    They get an id that `update` ignores, and the probability of a uniform draw from the ring. The
    usual importance weight, `(len(replay) * probability) ** -beta`, is then 1.
    """

    def __init__(self, parent: Node, ring: Ring) -> None:
        super().__init__("replay_labels", parent)
        self._ring = ring

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        fill = np.int64(NO_ID), np.float64(1 / max(1, len(self._ring)))
        if isinstance(block, Columns) and not block.borrowed:
            columns = [frozen(np.full(len(block), value)) for value in fill]
            tree = _labelled(trees.unflatten(block.structure, block.columns), columns)
            yield Columns.from_tree(tree, block.keys)
        else:
            yield Rows([_labelled(row, fill) for row in block.rows()], block.keys)


def _labelled(sample: Any, labels: Any) -> Any:
    if type(sample) is not tuple or list(map(type, sample)) != [dict, dict]:
        return sample
    values, valid = sample
    if clash := values.keys() & set(LABELS):
        raise PipelineError(
            f"hr.mix got samples with their own {min(clash)!r} beside those of a Replay with "
            "priorities, whose update would take them for its own. Rename that path."
        )
    return values | dict(zip(LABELS, labels, strict=True)), valid
