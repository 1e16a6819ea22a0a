"""Turns what a user's function returns into an iterator, and an exception from it into an error."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace.data import trees
from headrace.data.blocks import Failure
from headrace.graph.context.event_loop import EventLoop
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.live import LiveIterator
from headrace.graph.state import own_state
from headrace.support import _native
from headrace.support.arguments import type_name


def generated(
    stage: str, make: Callable[[], Any], run: Run, resume: Callable[[LiveIterator], None]
) -> Iterator[LiveIterator]:
    """A generator that has raised is over, so its error cannot be skipped."""
    try:
        live = LiveIterator(iterator_of(make(), run, f"The function of {stage}"))
    except Exception as error:
        failure = Failure.at(stage, 0, error)
    else:
        try:
            resume(live)
            yield live
        finally:
            close_iterator(live.iterator)
        if live.error is None:
            return
        failure = Failure.at(stage, live.made, live.error)
    raise failure.error


def iterator_of(iterable: Any, run: Run, giver: str) -> Iterator[Any]:
    if inspect.isgenerator(iterable):
        return iterable
    if hasattr(iterable, "__aiter__"):
        return EventLoop.of(run.scope).iterate(
            aiter(iterable), lambda box: _native.own(box, trees.copy_other)
        )
    if not isinstance(iterable, str | bytes | Mapping) and (
        hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")
    ):
        if own_state.has_own_state(iterable) and not isinstance(iterable, Iterator):
            return own_state.DatasetPass(iterable)
        iterator: Iterator[Any] = iter(iterable)
        return iterator
    raise TypeError(
        f"{giver} should yield elements or return an iterable of them, but it returned "
        f"{type_name(iterable)}. Use yield in place of return, or return a list."
    )
