"""cloudpickle, for code that travels between the trainer and its workers."""

import io
import sys
import weakref
from collections.abc import Callable
from functools import partial
from pickle import PickleBuffer
from typing import Any

import cloudpickle

from headrace.support.modules import SPAWNED_SCRIPT

_sent_by_value: weakref.WeakSet[type] = weakref.WeakSet()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        script = sys.modules.get(SPAWNED_SCRIPT)
        if script is not None and script.__name__ == SPAWNED_SCRIPT:
            cloudpickle.register_pickle_by_value(script)  # it knows only `__main__` for a script

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and reduced[5:]:
            _sent_by_value.add(value)
            return *reduced[:5], partial(_fill_unless_sent, reduced[5])
        return reduced


def keep_as_it_is(cls: type) -> None:
    """For a class that goes to the workers with a pipeline, and for their copies of it."""
    _sent_by_value.add(cls)


def _fill_unless_sent(fill: Callable[[type, Any], object], cls: type, members: Any) -> None:
    """A class that comes back must not have its methods and attributes replaced with copies."""
    if cls not in _sent_by_value:
        fill(cls, members)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    Pickler(stream, 5).dump(value)
    return stream.getvalue()


def dumps_in_parts(value: Any, reduce: Callable[[Any], Any]) -> list[memoryview]:
    """The pickle, and then the memory of each array in it. `reduce` may give None for any value."""

    class WithReduce(Pickler):
        def reducer_override(self, value: Any) -> Any:
            return reduce(value) or super().reducer_override(value)

    stream, buffers = io.BytesIO(), list[PickleBuffer]()
    WithReduce(stream, 5, buffer_callback=buffers.append).dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
