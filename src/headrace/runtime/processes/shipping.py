"""Sends a plan to the other processes, once: a pickle, and its large arrays, in a memory file."""

from __future__ import annotations

import io
import marshal
import pickle
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from headrace.core import pickling, shared, tensors
from headrace.core.errors import PipelineError
from headrace.core.file_version import FileVersion, mapped_at
from headrace.core.memory_file import MemoryFile
from headrace.core.node import Node
from headrace.runtime.processes import classes, own_modules

SHARED_ARRAY_BYTES = 64_000

attached: dict[bytes, MemoryFile] = {}
"""The files that this process has been sent, by token."""


class Attach(NamedTuple):
    """Comes with the descriptor of a memory file."""

    token: bytes


class Shipment(NamedTuple):
    file: bytes
    extents: list[tuple[int, int]]
    """The offset and size of the pickle, and then of each array."""

    import_time_values: dict[tuple[str, int], bytes]
    modules: dict[str, own_modules.Origin]


def ship(value: Any, pipeline: Node, files: dict[bytes, MemoryFile]) -> Shipment:
    """Adds to `files` all that must be attached before the shipment is opened."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, buffers, files)
    try:
        pickler.dump(value)
        pickler.dump(dict(pickler.by_value))
    except Exception as error:
        raise _cannot_ship(pipeline, error) from error
    file = MemoryFile()
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    extents = [(file.append(part), part.nbytes) for part in parts]
    at_import = shared.files_made_at_import()
    files.update({each.token: each for each in (file, *at_import.values())})
    tokens = {name: each.token for name, each in at_import.items()}
    return Shipment(file.token, extents, tokens, own_modules.origins())


class Unopened:
    """Opens a shipment at the first call, and gives the same value or error at each."""

    def __init__(self, shipment: Shipment, attach: Callable[[], object] = list) -> None:
        self._shipment = shipment
        self._attach = attach
        self._lock = threading.RLock()
        self._outcome: tuple[Any, Exception | None] | None = None

    def __call__(self) -> Any:
        with self._lock:
            if self._outcome is None:
                try:
                    self._attach()
                    self._outcome = _open(self._shipment), None
                except Exception as error:
                    error.add_note("Raised while a worker process loaded the pipeline's functions.")
                    self._outcome = None, error
        value, failure = self._outcome
        if failure is not None:
            raise failure
        return value


def _open(shipment: Shipment) -> Any:
    own_modules.import_from(shipment.modules)
    shared.expect_at_import(
        {n: attached[token] for n, token in shipment.import_time_values.items()}
    )
    contents = attached[shipment.file].view()
    data, *buffers = (contents[start : start + size] for start, size in shipment.extents)
    unpickler = pickle.Unpickler(io.BytesIO(data.data), buffers=buffers)
    value = unpickler.load()
    classes.register(unpickler.load())
    return value


class _Pickler(pickling.Pickler):
    def __init__(
        self, stream: Any, buffers: list[pickle.PickleBuffer], files: dict[bytes, MemoryFile]
    ) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            small = buffer.raw().nbytes < SHARED_ARRAY_BYTES
            if not small:
                buffers.append(buffer)
            return small

        super().__init__(stream, 5, buffer_callback=in_band)
        self._files = files
        self.by_value: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MemoryFile):
            self._files[value.token] = value
            return _attached_file, (value.token,)
        if type(value) in (np.ndarray, np.memmap) and value.nbytes >= SHARED_ARRAY_BYTES:
            return _reduce_mapped(value) or _contiguous(value).__reduce_ex__(5)
        if tensors.is_plain(value):
            return tensors.reduced(value)
        if type(value) is types.CodeType:  # cloudpickle drops its file, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.by_value[classes.token_for(value)] = value
        return reduced


def _attached_file(token: bytes) -> MemoryFile:
    return attached[token]


def _contiguous(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """NumPy would put any other array into the pickle itself, for each worker to copy."""
    if array.flags.forc:
        return np.asarray(array)
    copy = np.ascontiguousarray(array)
    copy.flags.writeable = array.flags.writeable
    return copy


def _reduce_mapped(array: np.ndarray[Any, Any]) -> tuple[Any, ...] | None:
    """A view of a file on disk is mapped again, since it may well be larger than memory."""
    whole, offset = mapped_at(array) or (None, 0)
    if whole is None or whole.mode == "c" or FileVersion.of(whole.filename).version is None:
        return None
    mode = "r+" if array.flags.writeable else "r"
    return _map_again, (whole.filename, mode, array.shape, array.dtype, offset, array.strides)


def _map_again(path: str, mode: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)


def _cannot_ship(pipeline: Node, error: Exception) -> PipelineError:
    culprit = "the pipeline"
    for node in pipeline.walk():
        try:
            _Pickler(io.BytesIO(), [], {}).dump(node.with_inputs())
        except Exception:
            culprit = f"stage {node.name}"
            break
    return PipelineError(
        f"Something that {culprit} holds or refers to cannot be pickled, so it cannot reach the "
        f"worker processes: {error}. Make such an object in each worker with "
        'hr.per_worker(factory), or use prefetch(mode="thread").'
    )
