"""When a stage may make its next call: at its `rate`, and not while a server has asked for a pause.

    worker --(WantsPermit, Hold)--> coordinator --(Permit, Hold)--> workers

Each process has one `Pacer`. That of a worker process follows the coordinator's, which gives out
permits one by one as they fall due. A permit is used at once and never returned, so a worker that
dies holds nothing, and a pause saves up no burst. Messages carry durations, since the clocks of a
cluster differ. A stage without a rate asks for nothing, and only hears of holds.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

# A timer that rings late may catch up by this much. The gaps between permits are longer by the same
# share of a second, so even then no second has more than the rate.
SLACK_SECONDS = 0.02


class Pace(NamedTuple):
    """Names the calls that are limited together. It is the same in every process."""

    token: str
    stage: str
    rate: float | None


class Paced:
    """A stage whose calls may have to wait."""

    pace: Pace | None = None


class WantsPermit(NamedTuple):
    pace: Pace


class Permit(NamedTuple):
    pace: Pace


class Hold(NamedTuple):
    pace: Pace
    seconds: float


class _Line:
    """The calls of one `Pace` that wait for a permit, each with the time when it came."""

    def __init__(self, due: float) -> None:
        self.waiting: deque[tuple[Future[None], float]] = deque()
        self.due = due
        self.asked = 0
        """How many permits the coordinator still owes."""

    def pruned(self) -> int:
        """Drops the calls at the front that have given up, and counts the rest."""
        while self.waiting and self.waiting[0][0].done():
            self.waiting.popleft()
        return len(self.waiting)


class Pacer:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.is_used = False
        self.held_until: dict[Pace, float] = {}
        self._lines: dict[Pace, _Line] = {}
        self._changed = threading.Condition()
        self._send: Callable[[WantsPermit | Hold], None] | None = None
        self._has_timer = False
        self._born = time.monotonic()

    def follow(self, send: Callable[[WantsPermit | Hold], None]) -> None:
        """From now on the coordinator decides. Its answers must be brought to `hear`."""
        self._send = send

    def seconds_held(self, pace: Pace) -> float:
        return max(0.0, self.held_until.get(pace, 0.0) - time.monotonic())

    def holds(self) -> list[Hold]:
        holds = [Hold(pace, self.seconds_held(pace)) for pace in self.held_until]
        return [hold for hold in holds if hold.seconds]

    def hold(self, pace: Pace, seconds: float) -> None:
        """No call of `pace` starts for that long, on any worker."""
        self.hear(Hold(pace, seconds))
        if self._send is not None:
            self._send(Hold(pace, seconds))

    def permit(self, pace: Pace) -> Future[None]:
        """It is done when one call may start. Cancel it to leave the line."""
        future: Future[None] = Future()
        with self._changed:
            line = self._lines.get(pace) or self._new_line(pace)
            line.waiting.append((future, time.monotonic()))
            if (send := self._send) is None:
                if not self._has_timer:
                    self._has_timer = True
                    threading.Thread(target=self._serve, name="headrace-pacer", daemon=True).start()
                self._changed.notify()
                return future
            # The permits that are owed to calls which have given up serve the next ones.
            asks = line.pruned() > line.asked
            line.asked += asks
        if asks:
            send(WantsPermit(pace))
        return future

    def hear(self, message: Permit | Hold) -> None:
        pace, now = message.pace, time.monotonic()
        with self._changed:
            if isinstance(message, Hold):
                # A new dict, so that calls can read it without the lock.
                held = {each: end for each, end in self.held_until.items() if end > now}
                self.held_until = held | {pace: max(held.get(pace, now), now + message.seconds)}
                return
            line = self._lines[pace]
            line.asked -= 1
            granted = [line.waiting.popleft()[0]] if line.pruned() else []
        _grant(granted)

    def _new_line(self, pace: Pace) -> _Line:
        now = time.monotonic()
        for each, line in list(self._lines.items()):
            if not (line.pruned() or line.asked) and line.due < now:
                del self._lines[each]
        # Before a restore or a recovery, another process may have made a call just now.
        line = self._lines[pace] = _Line(self._born + min(1.0, _gap(pace)))
        return line

    def _serve(self) -> None:
        while True:
            with self._changed:
                granted, soonest = self._take_due(time.monotonic())
                if not granted:
                    # It stays a little, so that calls which come one by one share a thread.
                    pause = SLACK_SECONDS if soonest is None else soonest - time.monotonic()
                    self._changed.wait(min(pause, 1.0))
                    if not any(line.waiting for line in self._lines.values()):
                        self._has_timer = False
                        return
            _grant(granted)

    def _take_due(self, now: float) -> tuple[list[Future[None]], float | None]:
        """The calls that may start, and when the next one may."""
        granted, later = [], []
        for pace, line in self._lines.items():
            while line.pruned():
                future, came = line.waiting[0]
                due = max(line.due, came, self.held_until.get(pace, 0.0), now - SLACK_SECONDS)
                if due > now:
                    later.append(due)
                    break
                line.waiting.popleft()
                line.due = due + _gap(pace)
                granted.append(future)
        return granted, min(later, default=None)


def _gap(pace: Pace) -> float:
    assert pace.rate is not None
    return (1 + SLACK_SECONDS) / pace.rate


def _grant(futures: list[Future[None]]) -> None:
    """Never under the pacer's lock, since a future's callback may take the coordinator's."""
    for future in futures:
        with contextlib.suppress(InvalidStateError):
            future.set_result(None)


PACER = Pacer()
os.register_at_fork(after_in_child=PACER.start_afresh)
