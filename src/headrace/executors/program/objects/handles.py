"""Open files, which each worker opens again, so that it reads what the trainer would.

A record holds the file's identity. So a file that the trainer has written to is opened anew at the
next epoch, and a worker that finds another file under the name raises in place of reading that.
"""

import contextlib
import gc
import io
import os
import pickle
import stat
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.executors.program.objects.rebuilding import Reduced
from headrace.support.errors import PipelineError
from headrace.support.system.file_version import mapped_at

_FILE_TYPES = io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.BufferedWriter, io.FileIO
_NEWLINES = "\n", "\r", "\r\n"


class FileIdentity(NamedTuple):
    path: str
    host: str
    inode: int
    size: int | None
    """None for a file that workers write to."""

    descriptor: str | None = None
    """A path to the trainer's open file, which still works once the file's name is gone."""

    def locate(self) -> str:
        same_host = self.host == os.uname().nodename
        for path in filter(None, (self.path, self.descriptor if same_host else None)):
            with contextlib.suppress(OSError):
                status = Path(path).stat()
                same_size = self.size in (None, status.st_size)
                if status.st_ino == self.inode if same_host else same_size:
                    return path
        raise PipelineError(
            f"Expected {self.path} to be the file that the trainer has open, but a worker finds "
            "another file there, or none. Keep it in place, under that name on every node."
        )


def _identify(path: str, descriptor: int | None = None, *, grows: bool = False) -> FileIdentity:
    status = Path(path).stat() if descriptor is None else os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise pickle.PicklingError(f"{path} is a pipe or a device, which only one process can read")
    link = None if descriptor is None else f"/proc/{os.getpid()}/fd/{descriptor}"
    if link is not None and Path(link).exists():
        path = os.path.realpath(link).removesuffix(" (deleted)")
    size = None if grows else status.st_size
    return FileIdentity(str(Path(path).absolute()), os.uname().nodename, status.st_ino, size, link)


def reduce_handle(value: Any) -> Reduced | None:
    """How to open `value` again, or None if it is no open file."""
    if type(value) in _FILE_TYPES:
        return _reduce_file(value)
    h5py = sys.modules.get("h5py")
    if h5py is not None and type(value) in (h5py.File, h5py.Group, h5py.Dataset) and value:
        return _reduce_hdf5(value, is_file=type(value) is h5py.File)
    return None


def only_writes(value: Any) -> bool:
    is_standard = value is sys.stdout or value is sys.stderr
    return type(value) in _FILE_TYPES and not is_standard and "w" in getattr(value, "mode", "")


def _reduce_file(file: Any) -> Reduced:
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    if file.closed:
        return _closed_file, ()
    binary = getattr(file, "buffer", file)
    if type(getattr(binary, "raw", binary)) is not io.FileIO:
        raise pickle.PicklingError("it is a stream that cannot be opened again by a path")
    appends = "a" in binary.mode
    if not (appends or file.readable()):
        raise pickle.PicklingError(f"workers would overwrite each other's output in {file.name}")
    file.flush()  # This also lets a text file tell its position after `next`, if it is at its end.
    where = _identify(str(file.name), file.fileno(), grows=appends)
    mode = "a" if appends else "r"
    options = {"buffering": 0 if type(file) is io.FileIO else -1}
    if isinstance(file, io.TextIOWrapper):
        text = {"encoding": file.encoding, "errors": file.errors, "newline": _newline_of(file)}
        options = text | {"buffering": 1 if appends else -1}  # type: ignore[assignment]
    else:
        mode, options = f"{mode}b", {"buffering": 0} if appends else options
    return _open_file, (where, mode, options, None if appends else file.tell())


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` that it was opened with, which no attribute tells."""
    held = gc.get_referents(file)
    for decoder in held:
        if isinstance(decoder, io.IncrementalNewlineDecoder):
            state = decoder.getstate()
            decoder.reset()
            sample = decoder.decode("\r\n".encode(file.encoding), final=True)
            decoder.setstate(state)
            return "" if sample == "\r\n" else None
    return next((each for each in held if type(each) is str and each in _NEWLINES), None)


def _open_file(
    where: FileIdentity, mode: str, options: dict[str, Any], position: int | None
) -> Any:
    file = Path(where.locate()).open(mode, **options)  # noqa: SIM115
    if position is not None:
        file.seek(position)
    return file


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _reduce_hdf5(value: Any, *, is_file: bool) -> Reduced:
    file = value.file
    if file.driver != "sec2" or value.name is None:
        raise pickle.PicklingError("it is HDF5 data that is not in one file on disk")
    if file.mode != "r":
        file.flush()
    descriptor = file.id.get_vfd_handle()
    changed = None if file.mode == "r" else os.fstat(descriptor).st_mtime_ns
    name = None if is_file else value.name
    return _open_hdf5, (_identify(file.filename, descriptor), name, file.swmr_mode, changed)


def _open_hdf5(where: FileIdentity, name: str | None, swmr: bool, changed: int | None) -> Any:
    import h5py

    path = where.locate()
    if changed is None:
        file = h5py.File(path, "r", swmr=swmr)
    else:
        # The trainer holds the lock, and HDF5 would answer from what it has read of the same path.
        file = h5py.File(Path(path).open("rb"), "r")  # noqa: SIM115
    return file if name is None else file[name]


def reduce_mapped(array: np.ndarray[Any, Any]) -> Reduced | None:
    """A view of a file on disk is mapped again, since it may well be larger than memory.

    None if it is no such view, or if its file has been replaced. It is then copied like any array.
    """
    whole, offset = mapped_at(array) or (None, 0)
    if whole is None or whole.mode == "c" or not _is_still_at_its_path(whole):
        return None
    mode = "r+" if array.flags.writeable else "r"
    layout = array.shape, array.dtype, offset, array.strides
    return _map_again, (_identify(os.fspath(whole.filename)), mode, layout)


def _is_still_at_its_path(whole: Any) -> bool:
    try:
        status = Path(whole.filename).stat()
    except OSError:
        return False
    with contextlib.suppress(OSError), Path("/proc/self/maps").open("rb") as mappings:
        for line in mappings:
            start, stop = (int(edge, 16) for edge in line.partition(b" ")[0].split(b"-"))
            if start <= whole.ctypes.data < stop:
                return int(line.split()[4]) == status.st_ino
    return bool(whole.base.size() == status.st_size)


def _map_again(where: FileIdentity, mode: Any, layout: tuple[Any, ...]) -> Any:
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, np.memmap(where.locate(), np.uint8, mode), offset, strides)
