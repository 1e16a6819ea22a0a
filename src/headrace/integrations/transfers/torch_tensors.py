"""Elements as torch tensors: over their own memory on the CPU, or copied to a device."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from headrace.api.loading.device_transfer import DeviceTransfer
from headrace.data import tensors
from headrace.data.trees import describe_path
from headrace.integrations.transfers.arrays import map_arrays
from headrace.support.errors import DataError
from headrace.support.extras import require

torch = require("torch", extra="torch", purpose='prefetch(to="torch")')


# CUDA's name for it is CU_STREAM_CAPTURE_MODE_RELAXED.
_RELAXED_CAPTURE = 2


def device_named(name: str) -> Any:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"prefetch got to={name!r}, which torch does not know: {error}") from None


def torch_transfer(device: Any) -> DeviceTransfer:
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


class AsTensors(DeviceTransfer):
    def start(self, element: Any) -> Any:
        return map_arrays(as_tensor, element)


class ToDevice(DeviceTransfer):
    def __init__(self, device: Any) -> None:
        self._device = device

    def start(self, element: Any) -> Any:
        return map_arrays(lambda array, path: as_tensor(array, path).to(self._device), element)


class Pinning(DeviceTransfer):
    """The base of the transfers that copy to pinned memory, on a thread beside the step."""

    starts_on_a_thread = True

    def __init__(self) -> None:
        self._index: int | None = None

    def _choose_device(self) -> None:
        """This waits for the first element, since a trainer sets the current device late."""
        if self._index is None:
            self._index = torch.cuda.current_device()

    def prepare_thread(self) -> None:
        torch.set_num_threads(1)  # Or each copy would take all the workers' cores.
        torch.cuda.set_device(self._index)
        # By default, pinning on any thread spoils a graph that another thread is capturing.
        with contextlib.suppress(OSError):  # Another maker's GPU has another library.
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class ToPinned(Pinning):
    def __init__(self) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise ValueError(
                f'prefetch got to="pinned", but torch {torch.__version__} sees no CUDA device '
                'here. Use to="torch" for ordinary tensors on the CPU.'
            )

    def start(self, element: Any) -> Any:
        self._choose_device()
        return map_arrays(lambda array, path: _pinned(as_tensor(array, path)), element)


class ToCuda(Pinning):
    """Copies from shared memory to pinned memory, and on to the device on a stream of its own.

    Torch's host allocator reuses pinned blocks, each only after the copy out of it has ended.
    """

    def __init__(self, device: Any) -> None:
        super().__init__()
        self._index = device.index
        self._stream: Any = None

    def start(self, element: Any) -> tuple[Any, list[Any], bool, Any]:
        self._choose_device()
        stream = self._stream = self._stream or torch.cuda.Stream(self._index)
        copies, others = [], []

        def copy(array: Any, path: str) -> Any:
            if not _can_be_pinned(tensor := as_tensor(array, path)):
                others.append(tensor)
                return tensor
            copies.append(_pinned(tensor).to(stream.device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(stream):
            return map_arrays(copy, element), copies, bool(others), stream.record_event()

    def finish(self, started: tuple[Any, list[Any], bool, Any]) -> Any:
        converted, copies, has_others, copied = started
        device = self._stream.device
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        for tensor in copies:
            # Or the side stream could reuse its memory while the step still reads it.
            tensor.record_stream(current)
        # These go on the consumer's stream, as a sparse tensor has no record_stream.
        return (
            map_arrays(lambda tensor, _: tensor.to(device), converted) if has_others else converted
        )


def _can_be_pinned(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.layout is torch.strided)


def _pinned(tensor: Any) -> Any:
    return tensor.contiguous().pin_memory() if _can_be_pinned(tensor) else tensor
