"""`Shared`: a value that the trainer changes while workers run.

Once it goes to another process, the value lives in a file in memory: a small pickle, and beside it
the bytes of its arrays and tensors, written once for all workers. A header has its version and its
place. `set` writes under an exclusive lock, to a place that is free, and changes the header last.
`get` compares the version, and reads under a shared lock only if that has changed. So a reader
never sees half of an update, even if the writer is killed. Machines that cannot map the file get
each update through a follower, and keep a mirror of it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np

from headrace.data import tensors, trees
from headrace.graph.context.origin import ACTOR
from headrace.support.errors import PipelineError
from headrace.support.system.memory_file import MemoryFile, aligned

T = TypeVar("T")

_HEADER = struct.Struct("<QQQ")  # version, offset, size
_FIRST_OFFSET = aligned(_HEADER.size)
_WAIT_SECONDS, _WARNING_SECONDS = 0.001, 30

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
        self._setter = threading.current_thread()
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
                version, offset, size = _header(file)
                if version != self._version:
                    self._value, self._version = _read(file, offset, size), version
        if (actor := ACTOR.get()) is None:
            return self._value
        # Actors share workers, and one may add noise to its weights in place.
        with self._lock:
            version, value = self._version, self._value
        if (own := actor.values.get(self)) is None or own[0] != version:
            own = actor.values[self] = version, trees.owned(value)
        return cast(T, own[1])

    @property
    def version(self) -> int:
        """How often it has been set.

        >>> weights = hr.Shared(0.0)
        >>> weights.set(0.1)
        >>> weights.version
        1
        """
        if (file := self._file) is None:
            return self._version
        return _header(file)[0]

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
        value, self._setter = trees.owned(value), threading.current_thread()
        with self._lock:
            file = self._file
            if file is None:
                self._value, self._version = value, self._version + 1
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
            parts = pickling.dumps_in_parts(value, _as_an_array)
        except Exception as error:
            raise PipelineError(
                f"A Shared value cannot be pickled, so it cannot reach the workers: {error}"
            ) from error
        _store(file, parts, version)
        self._value, self._version = value, version
        for follower in _followers.get(file, ()):
            follower(file.token, _contents(file))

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
                file.write(_HEADER.pack(0, _FIRST_OFFSET, 0), 0)
                self._write(file, self._value, self._version)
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
        follower(file.token, _contents(file))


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
    shared._lock, shared._version, shared._file = threading.Lock(), -1, file
    shared._setter = threading.current_thread()
    return shared


def _header(file: MemoryFile) -> tuple[int, int, int]:
    return _HEADER.unpack(os.pread(file.descriptor, _HEADER.size, 0))


def _as_an_array(value: Any) -> Any:
    """torch's own way would copy a tensor into the pickle."""
    return tensors.reduced(value) if tensors.is_plain(value) else None


def _store(file: MemoryFile, parts: list[memoryview], version: int) -> None:
    """The parts follow a list of their number and their sizes."""
    sizes = [part.nbytes for part in parts]
    parts = [np.array([len(parts), *sizes], np.int64).data, *parts]
    total = sum(aligned(part.nbytes) for part in parts)
    _, old_offset, old_size = _header(file)
    start = offset = _FIRST_OFFSET if _FIRST_OFFSET + total <= old_offset else old_offset + old_size
    for part in parts:
        file.write(part, offset)
        offset += aligned(part.nbytes)
    file.write(_HEADER.pack(version, start, total), 0)


def _read(file: MemoryFile, offset: int, size: int) -> Any:
    """Its arrays are views of one new buffer, which no later update touches."""
    file.read_into(data := np.empty(size, np.uint8), offset)
    numbers = data.view(np.int64)
    sizes, parts = numbers[1 : 1 + numbers[0]].tolist(), []
    at = aligned(numbers.itemsize * (1 + len(sizes)))
    for each in sizes:
        parts.append(data[at : at + each].data)
        at += aligned(each)
    return pickle.loads(parts[0], buffers=parts[1:])


def _contents(file: MemoryFile) -> bytes:
    """A file that has only the present value."""
    version, offset, size = _header(file)
    contents = bytearray(_FIRST_OFFSET + size)
    _HEADER.pack_into(contents, 0, version, _FIRST_OFFSET, size)
    file.read_into(memoryview(contents)[_FIRST_OFFSET:], offset)
    return bytes(contents)


class SetWatch:
    """For a thread that needs another `set` before it can go on."""

    def __init__(self, policy: Shared[Any], actors: Any) -> None:
        self._policy = policy
        self._warning_at = time.monotonic() + _WARNING_SECONDS
        self._problem = (
            f"{actors.name} has lag={actors.lag}, so its {actors.count} actors wait for the next "
            "policy.set(), but the trainer waits for more of their elements. Call set() once for "
            f"each {actors.count} elements, as after each batch({actors.count}), with no filter "
            "before that; or let the actors run free with lag=None. If an actor has ended or "
            "failed, a round has fewer elements: catch errors within the actor, so that it goes on."
        )

    def check(self) -> None:
        """It raises unless another thread could be the one that sets it."""
        others = set(threading.enumerate()) - {threading.current_thread()}
        if not any(each is self._policy._setter or not each.daemon for each in others):
            raise PipelineError(self._problem)
        if time.monotonic() >= self._warning_at:
            self._warning_at = float("inf")
            warnings.warn(
                f"Unless another thread sets it, this hangs: {self._problem}", stacklevel=1
            )


def wait_for_a_set(policy: Shared[Any], version: int, actors: Any) -> None:
    watch = None
    while policy.version < version:
        watch = watch or SetWatch(policy, actors)
        watch.check()
        time.sleep(_WAIT_SECONDS)
