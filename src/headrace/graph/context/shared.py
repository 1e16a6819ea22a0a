"""`Shared`: a value that the trainer changes while workers run.

Once it goes to another process, the value lives as a pickle in a file in memory, behind a version
number. `set` writes under an exclusive lock. `get` compares the version, and unpickles under a
shared lock only if that has changed. So a reader never sees half of an update. Machines that cannot
map the file get each update through a follower, and keep a mirror of it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from headrace.data import trees
from headrace.support.errors import PipelineError
from headrace.support.system.memory_file import MemoryFile

T = TypeVar("T")

_HEADER = struct.Struct("<QQ")  # version, size

updates = 0
"""How often any value has been set in this process."""

_existing: weakref.WeakSet[Shared[Any]] = weakref.WeakSet()

Follower = Callable[[bytes, bytes], None]
"""Is told a file's token and its new contents, for the machines that cannot map it."""

_followers: weakref.WeakKeyDictionary[MemoryFile, list[Follower]] = weakref.WeakKeyDictionary()
_mirrors: weakref.WeakSet[MemoryFile] = weakref.WeakSet()
_mirroring = threading.RLock()


class Shared(Generic[T]):
    """A value that the trainer can change while workers run, such as a policy's weights.

    `get` returns the latest value that was `set`, whole, and is cheap while that has not changed.
    Elements already in a loader's buffer keep the value that they were made with.

    >>> scale = hr.Shared(1)
    >>> scaled = hr.range(3).map(lambda x: x * scale.get())
    >>> scale.set(10)
    >>> list(scaled)
    [0, 10, 20]
    """

    def __init__(self, value: T) -> None:
        self._lock = threading.Lock()
        self._value = trees.owned(value)
        self._version = 0
        self._file: MemoryFile | None = None
        _existing.add(self)

    def get(self) -> T:
        """The current value. Callers share it, so do not change it in place.

        >>> hr.Shared({"temperature": 0.5}).get()
        {'temperature': 0.5}
        """
        file = self._file
        if file is not None and _header(file)[0] != self._version:
            with self._locked(file, exclusive=False):
                version, size = _header(file)
                if version != self._version:
                    self._value = pickle.loads(bytes(file.view()[_HEADER.size :][:size]))
                    self._version = version
        return self._value

    def set(self, value: T) -> None:
        """Replaces the value with a copy of `value`, in every worker.

        >>> level = hr.Shared("easy")
        >>> with hr.range(2).map(lambda _: level.get()).prefetch() as loader:
        ...     first = list(loader)
        ...     level.set("hard")
        ...     first, list(loader)
        (['easy', 'easy'], ['hard', 'hard'])
        """
        global updates
        updates += 1
        value = trees.owned(value)
        with self._lock:
            file = self._file
            if file is None:
                self._value = value
                return
        with self._locked(file, exclusive=True):
            self._write(file, value, _header(file)[0] + 1)

    def _write(self, file: MemoryFile, value: T, version: int) -> None:
        if file in _mirrors:
            raise PipelineError(
                'With mode="ray" only the trainer can set a Shared value. Return the new value '
                "as part of an element, and set it there."
            )
        from headrace.support import pickling  # cloudpickle is slow to import.

        try:
            data = pickling.dumps(value)
        except Exception as error:
            raise PipelineError(
                f"A Shared value cannot be pickled, so it cannot reach the workers: {error}"
            ) from error
        file.write(data, _HEADER.size)
        file.write(_HEADER.pack(version, len(data)), 0)
        self._value, self._version = value, version
        for follower in _followers.get(file, ()):
            follower(file.token, _HEADER.pack(version, len(data)) + data)

    @contextlib.contextmanager
    def _locked(self, file: MemoryFile, *, exclusive: bool) -> Iterator[None]:
        with _mirroring, self._lock:
            # The system lifts this lock when its holder dies.
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            try:
                yield
            finally:
                fcntl.lockf(file.descriptor, fcntl.LOCK_UN)

    def _published(self) -> MemoryFile:
        with self._lock:
            if self._file is None:
                file = MemoryFile()
                self._write(file, self._value, 1)
                self._file = file
            _followers.setdefault(self._file, [])
            return self._file

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (self._published(),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def any_exists() -> bool:
    return bool(_existing)


def holds_a_value(file: MemoryFile) -> bool:
    return file in _followers


def follow(file: MemoryFile, follower: Follower) -> None:
    """Tells `follower` of the value in `file` now, and at each `set` until `unfollow`."""
    with _mirroring:
        _followers[file].append(follower)
        follower(file.token, file.view()[: _HEADER.size + _header(file)[1]].tobytes())


def held_still() -> contextlib.AbstractContextManager[Any]:
    """No follower is told of a `set` meanwhile."""
    return _mirroring


def unfollow(follower: Follower) -> None:
    for file, followers in list(_followers.items()):
        _followers[file] = [each for each in followers if each != follower]


def mirror(file: MemoryFile, contents: Any) -> None:
    """Writes what a follower was told into another machine's copy of the file."""
    with _mirroring:
        _mirrors.add(file)
        file.write(contents, 0)


def _attached(file: MemoryFile) -> Shared[Any]:
    shared = Shared.__new__(Shared)
    shared._lock, shared._version, shared._file = threading.Lock(), 0, file
    return shared


def _header(file: MemoryFile) -> tuple[int, int]:
    return _HEADER.unpack(os.pread(file.descriptor, _HEADER.size, 0))
