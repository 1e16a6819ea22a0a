"""The trainer's side of `hr.actors`: it turns each `set` of a policy into a round of its actors.

A round is allowed when the trainer comes back for data, and only one each time. A trainer that
sets its policy after every minibatch would otherwise have several rounds made with one set of
weights, and train on the later ones when they are stale. The other sets are not forgotten: each
allows a round when the trainer would otherwise have to wait for ever. The first rounds wait for the
trainer too, so that they have the weights of its first request.
"""

import logging
import time

from headrace.graph.access import Stateful
from headrace.graph.context.origin import Pass, Reader
from headrace.graph.context.shared import SetWatch
from headrace.graph.interfaces import Acting
from headrace.graph.node import Node
from headrace.graph.state.records import StreamPosition
from headrace.protocol.executor import TICK_SECONDS, Executor, Tick
from headrace.protocol.messages import Allow

# A block that is on its way between two threads looks like none, so one look is not enough.
_SURE_SECONDS = 1.0


class Rounds:
    """It serves one pass, which has a new job after each death."""

    def __init__(self, pipeline: Node, executor: Executor) -> None:
        self._pipeline, self._executor = pipeline, executor
        self._actors = [node for node in pipeline.walk() if isinstance(node, Acting)]
        self._paced = [node for node in self._actors if node.lag is not None]
        self.lag: int | None = None
        """How many versions old the latest element was when it came to the trainer."""

        self._pass = Pass()
        self._has_warned = False

    def begin(self, job: int, reader: Reader) -> None:
        self._job = job
        self._pass.begin(reader)
        self._has_asked, self._in_use = False, set[int]()
        """The stages of which the trainer may have got data since their last round was allowed."""

        self._versions = {node.number: _version(node) for node in self._paced}
        self._unused = dict.fromkeys(self._versions, 0)

    def end(self) -> None:
        self._pass.end()

    def allow_due(self) -> None:
        """A round that began before the trainer has had any of the last one would be stale."""
        for node in self._paced:
            sets = self._new_sets(node)
            if not self._has_asked:
                self._executor.request(Allow(self._job, node.number, (node.lag or 0) + 1))
            elif sets and node.number in self._in_use:
                self._unused[node.number] += sets - 1
                self._in_use.remove(node.number)
                self._executor.request(Allow(self._job, node.number))
            else:
                self._unused[node.number] += sets
        self._has_asked = True

    def _new_sets(self, node: Acting) -> int:
        """How often its policy has been set since the last call."""
        before, self._versions[node.number] = self._versions[node.number], _version(node)
        return self._versions[node.number] - before

    def note_data(self) -> None:
        self._pass.note_data()
        self._in_use.update(self._versions)

    def received(self, position: StreamPosition) -> None:
        if len(self._actors) == 1 and self._actors[0].policy is not None:
            [actors] = self._actors
            made_with = _state_of_actors(self._pipeline, position)
            self.lag = _version(actors) - made_with if type(made_with) is int else None
            if self.lag and actors.lag == 0 and not self._has_warned:
                self._has_warned = True
                logging.getLogger("headrace").warning(
                    "%s has lag=0, but an element came whose weights are out of date, as the "
                    "policy was set within a round. To stay on-policy, take all %d elements of a "
                    "round before each set, as with batch(%d).",
                    actors.name,
                    actors.count,
                    actors.count,
                )

    def watch(self) -> Tick | None:
        """For a wait that begins now. It raises if only a `set` that cannot come would end it."""
        if not self._paced:
            return None
        watches: dict[int, tuple[float, SetWatch]] = {}

        def tick() -> None:
            for node in self._paced:  # Another thread may set the policy during the wait.
                self._unused[node.number] += self._new_sets(node)
            report = self._executor.report(patience=TICK_SECONDS)
            for node in self._paced:
                if node.number not in report.out_of_rounds or node.policy is None:
                    watches.pop(node.number, None)
                elif self._unused[node.number]:
                    self._unused[node.number] -= 1
                    self._executor.request(Allow(self._job, node.number))
                else:
                    new = time.monotonic(), SetWatch(node.policy, node)
                    since, watch = watches.setdefault(node.number, new)
                    if time.monotonic() - since >= _SURE_SECONDS:
                        watch.check()

        return tick


def _version(node: Acting) -> int:
    return 0 if node.policy is None else node.policy.version


def _state_of_actors(node: Node, position: StreamPosition | None) -> object:
    """None if a stage on the way cannot tell where its input is."""
    while position is not None and len(node.inputs) == 1:
        if isinstance(node, Stateful):
            position, node = node.input_position(position), node.counted_input
        else:
            node, position = node.inputs[0], position if node.traits.one_to_one else None
    return position.state if position is not None and isinstance(node, Acting) else None
