"""Elements as torch tensors: over their own memory on the CPU, or copied to a device."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from headrace.core import tensors
from headrace.core.errors import DataError
from headrace.core.extras import require
from headrace.core.trees import describe_path
from headrace.frameworks.placement import Placement, map_arrays

torch = require("torch", extra="torch", purpose='prefetch(to="torch")')


def torch_placement(device: Any) -> Placement:
    if device is None:
        return AsTensors()
    if device.type not in ("cpu", "meta"):
        backend: Any = getattr(torch, device.type, None)
        count = backend.device_count() if hasattr(backend, "device_count") else None
        if count is not None and (device.index or 0) >= count:
            raise ValueError(
                f"prefetch got to=torch.device({str(device)!r}), but torch {torch.__version__} "
                f"sees {count} {device.type} devices here. Choose one that exists, or "
                'to="torch" for tensors on the CPU.'
            )
        if count is None:
            _try_out(device)
    return ToCuda(device) if device.type == "cuda" else ToDevice(device)


def _try_out(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, ImportError, AssertionError) as error:
        raise ValueError(
            f"prefetch got to=torch.device({str(device)!r}), but torch {torch.__version__} cannot "
            'make a tensor there. Import the library of that device first, or use to="torch" for '
            "tensors on the CPU."
        ) from error


def as_tensor(array: Any, path: str) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    try:
        if array.flags.writeable:
            return torch.from_numpy(array)
    except (TypeError, ValueError):  # a byte order, strides or a dtype that it does not take
        pass
    name = array.dtype.name
    if not isinstance(getattr(torch, name, None), torch.dtype):
        raise DataError(
            f"Expected a dtype that torch has in {describe_path(path)}, but got {name}. "
            "Convert it in a map first."
        )
    if not tensors.numpy_has(name):
        array = array.view(f"i{array.itemsize}")
    if not (array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return tensors.from_array(array, name)


class AsTensors(Placement):
    def start(self, element: Any) -> Any:
        return map_arrays(as_tensor, element)


class ToDevice(Placement):
    def __init__(self, device: Any) -> None:
        self._device = device

    def start(self, element: Any) -> Any:
        return map_arrays(lambda array, path: as_tensor(array, path).to(self._device), element)


class ToCuda(Placement):
    """Shared memory, to pinned memory, to the device: on a thread and a stream of their own.

    The first copy is over when `pin_memory` returns, and the thread holds the element until then.
    Torch's host allocator reuses pinned blocks, each only after the copy out of it has ended.
    """

    starts_early = True

    def __init__(self, device: Any) -> None:
        self._device = device
        self._stream: Any = None

    def start(self, element: Any) -> Future[tuple[Any, list[Any], Any]]:
        if self._stream is None:  # no sooner, since a trainer sets the current device late
            self._stream = torch.cuda.Stream(self._device)
            # As in torch's own pinning thread. Or each copy would take all the workers' cores.
            self._copier = ThreadPoolExecutor(1, "headrace-copy", torch.set_num_threads, (1,))
        current = torch.cuda.current_stream(self._stream.device)
        return self._copier.submit(_copy, element, self._stream, current)

    def finish(self, started: Future[tuple[Any, list[Any], Any]]) -> Any:
        placed, copies, copied = started.result()
        current = torch.cuda.current_stream(self._stream.device)
        current.wait_event(copied)
        for tensor in copies:
            # Or the side stream could reuse its memory while the step still reads it.
            tensor.record_stream(current)
        return placed


def _copy(element: Any, stream: Any, consumers: Any) -> tuple[Any, list[Any], Any]:
    copies = []

    def copy(array: Any, path: str) -> Any:
        tensor = as_tensor(array, path)
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            # Its memory must not be the side stream's, and a sparse tensor has no record_stream.
            with torch.cuda.stream(consumers):
                return tensor.to(stream.device)
        copies.append(tensor.contiguous().pin_memory().to(stream.device, non_blocking=True))
        return copies[-1]

    torch.cuda.set_device(stream.device)
    with torch.cuda.stream(stream):
        return map_arrays(copy, element), copies, stream.record_event()
