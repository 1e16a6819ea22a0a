"""Lets the workers in other processes share the pacer of the coordinator's process."""

import contextlib
import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from headrace.executors.coordination.links import ThreadLink, WorkerLink
from headrace.graph.context.pacing import PACER, Hold, Pace, Permit, WantsPermit


class PaceRelay:
    """Its methods are called under the coordinator's `lock`."""

    def __init__(
        self, lock: contextlib.AbstractContextManager[Any], links: Mapping[Any, WorkerLink]
    ) -> None:
        self._lock = lock
        self._links = links
        self._owed: dict[Future[None], WorkerLink] = {}

    def hear(self, link: WorkerLink, message: WantsPermit | Hold) -> None:
        if isinstance(message, Hold):
            PACER.hear(message)
            for other in self._links.values():
                if other is not link and not isinstance(other, ThreadLink):
                    other.send(message)
        else:
            permit = PACER.permit(message.pace)
            self._owed[permit] = link
            permit.add_done_callback(functools.partial(self._pass_on, message.pace))

    def welcome(self, link: WorkerLink) -> None:
        """A new worker has missed the holds that are under way."""
        if not isinstance(link, ThreadLink) and (holds := PACER.holds()):
            link.send(*holds)

    def forget(self, link: WorkerLink) -> None:
        """The calls of a worker that has died or stopped leave the line."""
        for permit in [permit for permit, owner in self._owed.items() if owner is link]:
            del self._owed[permit]
            permit.cancel()

    def _pass_on(self, pace: Pace, permit: Future[None]) -> None:
        with self._lock:
            if (link := self._owed.pop(permit, None)) is not None:
                link.send(Permit(pace))
