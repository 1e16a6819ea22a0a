"""`retries`, `retry_on` and `rate`: when a call may start, and whether a failed one is made again.

The policy only says what to wait for. So plain and async functions can share it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import numbers
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from headrace.graph.context.pacing import PACER, Pace
from headrace.graph.context.scope import active_scope, current_scope
from headrace.support.arguments import is_async, type_name, whole_number
from headrace.support.wording import format_seconds, printable

FIRST_BACKOFF_SECONDS = 0.05
LONGEST_BACKOFF_SECONDS = 10.0
MOST_DOUBLINGS = 30
MOST_JITTER = 0.5
JITTER_STEPS = 1009  # A prime, so that a coarse clock still reaches all of them.

# A longer pause would look like a hang, so only the user's own `retry_on` can ask for one.
LONGEST_RETRY_AFTER_SECONDS = 300.0
NOTABLE_HOLD_SECONDS = 10.0

PASSING_CLIENT_ERRORS = 408, 429

RetryOn = Callable[[Any], bool | float | None]


class CallPolicy:
    def __init__(self, pace: Pace, retries: int, retry_on: RetryOn | None) -> None:
        self.pace = pace
        self.retries = retries
        self._retry_on = retry_on
        self._has_rate = pace.rate is not None

    @classmethod
    def checked(
        cls, stage: str, fn: object, retries: int, rate: float | None, retry_on: RetryOn | None
    ) -> CallPolicy | None:
        """None for a stage that just calls its function."""
        retries = whole_number(retries, "map's retries", 0)
        if retry_on is not None:
            _check_retry_on(stage, retry_on, retries)
        if rate is None and not retries:
            return None
        return cls(Pace(_token(fn), stage, _checked_rate(rate)), retries, retry_on)

    def may_wait(self) -> bool:
        """Whether `waits` can have any. Most calls are spared that generator."""
        PACER.is_used = True
        return self._has_rate or (self.pace in held if (held := PACER.held_until) else False)

    def waits(self) -> Iterator[Future[None] | float]:
        """The permits and the seconds to wait for before a try, one after the other."""
        pace, tally = self.pace, current_scope().tally
        has_permit = pace.rate is None
        while (held := PACER.seconds_held(pace)) or not has_permit:
            start = time.monotonic()
            yield held or PACER.permit(pace)
            tally.add_wait(pace, start, time.monotonic(), for_permit=not held)
            # A permit that a hold has overtaken is void, or all such would be used at its end.
            has_permit = pace.rate is None or not held

    def pause_after(self, error: Exception, attempt: int) -> float | None:
        """The seconds until this call is made again, beyond any hold. None if it has failed."""
        status, asked = _reply_in(error)
        verdict = self._verdict(error, status)
        if verdict is True and asked > LONGEST_RETRY_AFTER_SECONDS:
            error.add_note(
                f"The server asks for a pause of {format_seconds(asked)}, but map waits for at "
                f"most {LONGEST_RETRY_AFTER_SECONDS:g} s. To wait longer, return the seconds from "
                "retry_on."
            )
            verdict = False
        if seconds := asked if verdict is True else verdict:
            self._hold(seconds, error)
        if verdict is not False and attempt < self.retries:
            return _backoff(attempt) if verdict is True and not asked else 0.0
        if attempt:
            error.add_note(f"Tried {attempt + 1} times.")
        return None

    def _verdict(self, error: Exception, status: int | None) -> bool | float:
        if self._retry_on is None:
            return status is None or status // 100 != 4 or status in PASSING_CLIENT_ERRORS
        try:
            verdict: object = self._retry_on(error)
        except Exception as own:
            own.add_note(f"Raised by retry_on, which was given a {type_name(error)}.")
            raise
        if verdict is None or isinstance(verdict, bool | np.bool_):
            return bool(verdict)
        if isinstance(verdict, numbers.Real) and math.isfinite(verdict):
            return max(0.0, float(verdict))  # A time that has just passed gives less than 0.
        got = verdict if isinstance(verdict, float) else type_name(verdict)
        raise TypeError(
            f"The retry_on of {self.pace.stage} should return False, True or a finite number of "
            f"seconds, but it returned {got}. Convert its result with bool() or float()."
        )

    def _hold(self, seconds: float, error: Exception) -> None:
        is_news = seconds - PACER.seconds_held(self.pace) >= NOTABLE_HOLD_SECONDS
        PACER.hold(self.pace, seconds)
        if is_news:
            logging.getLogger("headrace").warning(
                "All calls of %s wait for %s, as was asked after a %s.",
                printable(self.pace.stage),
                format_seconds(seconds),
                type_name(error),
            )


def _token(fn: Any) -> str:
    """A map that a stage builds anew for each element is one stage, known by its function."""
    if active_scope() is None:
        return os.urandom(8).hex()
    while isinstance(fn, functools.partial):
        fn = fn.func
    line = getattr(getattr(fn, "__code__", None), "co_firstlineno", 0)
    return f"{getattr(fn, '__qualname__', type_name(fn))}:{line}"


def _checked_rate(rate: object) -> float | None:
    if rate is None:
        return None
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real):
        raise TypeError(
            f"Expected a number of calls a second as map's rate, but got {type_name(rate)}. "
            "For 100 a minute, write rate=100 / 60."
        )
    if not 0 < float(rate) < math.inf:
        raise ValueError(
            f"Expected a positive number of calls a second as map's rate, but got {rate}. "
            "For no limit, leave it out."
        )
    return float(rate)


def _check_retry_on(stage: str, retry_on: object, retries: int) -> None:
    is_class = isinstance(retry_on, type)
    if is_class or not callable(retry_on) or is_async(retry_on):
        got = "a class" if is_class else "an async one" if callable(retry_on) else None
        raise TypeError(
            f"{stage} expected a plain function of an error as retry_on, but got "
            f"{got or type_name(retry_on)}. Write one such as "
            "retry_on=lambda error: isinstance(error, OSError)."
        )
    if not retries:
        raise ValueError(
            f"{stage} has retry_on, but no retries, so it would try nothing again. Say how often "
            "it may, as in retries=3."
        )


def _reply_in(error: BaseException) -> tuple[int | None, float]:
    """The status of the HTTP reply behind an error or its cause, and the pause that it asks for."""
    from headrace.storage.network import replies  # It brings all of storage, which is slow.

    for each in (error, error.__cause__ or error):
        # Another library's error may have attributes of these names that mean something else.
        with contextlib.suppress(Exception):
            if hasattr(each, "headers") or hasattr(each, "response"):
                status, asked = replies.status_of(each), replies.seconds_to_wait(each)
                if isinstance(status, int) or asked:
                    return status if isinstance(status, int) else None, asked
    return None, 0.0


def _backoff(attempt: int) -> float:
    # Jitter keeps failed calls from returning in step. The clock's leaves `random` alone.
    jitter = 1 + MOST_JITTER * (time.perf_counter_ns() % JITTER_STEPS) / JITTER_STEPS
    doubled = FIRST_BACKOFF_SECONDS * 2.0 ** min(attempt, MOST_DOUBLINGS)
    return min(LONGEST_BACKOFF_SECONDS, doubled * jitter)
