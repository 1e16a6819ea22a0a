"""Notices where the trainer's adds may go from old actors' steps to those of new ones.

Steps do not say where they come from, and a column `is_first` is the only sure sign of a new
episode. Without one, a stream is taken to follow the passes that were giving data when the trainer
began it. Actors that start later, as for an evaluation, do not count while those still run.

A loop may keep elements for a while before it adds them. After a death, its next adds may then be
of either start. So each of them counts as a break, until as many elements have come as the loop
has ever kept. That cuts a few episodes short, but joins none.
"""

import logging
import weakref
from typing import NamedTuple

from headrace.graph.context import origin
from headrace.graph.context.origin import Pass

_log = logging.getLogger("headrace")


class _LastAdd(NamedTuple):
    time: int
    followed: dict[Pass, tuple[int, bool]]
    """Where each had last started again, and whether it was over."""

    was_in_doubt: bool


class _Delay(NamedTuple):
    taken_at_last_add: int = 0
    longest: int = 0
    """The most elements that the trainer has taken between two adds."""


class RestartWatch:
    def __init__(self) -> None:
        self.own_streams: set[int] = set()
        """Those that the trainer began before any actors had given it data."""

        self._made_at = origin.latest
        self._last_adds: dict[int, _LastAdd] = {}
        self._delays: weakref.WeakKeyDictionary[Pass, _Delay] = weakref.WeakKeyDictionary()
        self._has_warned = False

    def is_break(self, stream: int) -> bool:
        """Whether the steps that are added now may not continue those added before."""
        last = self._last_adds.get(stream)
        followed = {each: (each.restarted_at, each.is_over) for each in self._passes(stream, last)}
        in_doubt = [each for each in followed if self._may_be_of_either_start(each)]
        self._last_adds[stream] = _LastAdd(origin.latest, followed, bool(in_doubt))
        if in_doubt and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Actors have started again while steps were waiting to be added to a Replay. It "
                "cannot tell old steps from new ones, so it cuts off unfinished episodes at the "
                "next adds. To keep them whole, mark their first steps in a column is_first."
            )
        if last is None or not last.followed:
            return bool(in_doubt)
        return bool(in_doubt) or last.was_in_doubt or last.followed != followed

    def _passes(self, stream: int, last: _LastAdd | None) -> list[Pass]:
        before = list(last.followed) if last else []
        running = [each for each in before if not each.is_over]
        if running and len(running) == len(before):
            return running
        newer = origin.passes_since(last.time if last else self._made_at)
        running += [each for each in newer if not each.is_over]
        is_own = not before if last else stream in self.own_streams
        # The loop may add a pass's steps after its end, as it does with `list(loader)`.
        return running if running or is_own else newer or before

    def _may_be_of_either_start(self, each: Pass) -> bool:
        delay, taken = self._delays.get(each, _Delay()), each.taken()
        delay = _Delay(taken, max(delay.longest, taken - delay.taken_at_last_add))
        self._delays[each] = delay
        return each.restarted_at > 0 and taken - each.restarted_at < delay.longest
