"""Open HDF5 files, and walks over them that never leave the file."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.episodes.fields import Names
from headrace.episodes.hdf5 import collector
from headrace.formats.opening import stream_of, watched
from headrace.storage import FileRef, Stamp, advice
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.extras import require
from headrace.support.tags import tagged

OPEN_FILES = 32
MAX_DEPTH = 16
MAX_MEMBERS = 10_000

# Without room for a whole chunk, HDF5 reads it in as many pieces as it has rows.
_CHUNK_CACHE_BYTES = 16_000_000
_FAILURES = OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError

# A file closes when its last user lets go of it. It must not outlive Python, which reads for it.
_open: BoundedCache[Any] = BoundedCache(OPEN_FILES)
atexit.register(_open.clear)


@functools.cache
def library() -> Any:
    return require("h5py", extra="hdf5", purpose="hr.hdf5_episodes")


@tagged("episodes.hdf5.files.File")
class Hdf5File(NamedTuple):
    path: FileRef
    stamp: Stamp

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The h5py file. Whatever goes wrong while it is in use becomes a `DataError`."""
        with collector.paused() if self.path.remote else watched(self.path, self.stamp):
            try:
                yield _open.get(self, self._open)
            except _FAILURES as error:
                raise DataError(
                    f"It cannot be read as HDF5: {str(error).strip(chr(39))}. "
                    f"{advice(self.path, 'HDF5')}"
                ) from error

    def _open(self) -> Any:
        return library().File(stream_of(*self), "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)


def is_group(member: Any) -> bool:
    return isinstance(member, library().h5g.GroupID)


def is_dataset(member: Any) -> bool:
    return isinstance(member, library().h5d.DatasetID)


def names_in(group: Any) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return [name.decode(errors="surrogateescape") for name in names]


def find(group: Any, path: str, hops: list[bytes] | None = None) -> Any:
    """The low-level object at `path`, or None. HDF5 itself would follow links to any file."""
    h5py, member = library(), group
    hops = [] if hops is None else hops
    if path.startswith("/"):
        member = h5py.h5g.open(group, b"/")
    for name in path.encode(errors="surrogateescape").split(b"/"):
        if name in (b"", b"."):
            continue
        if not is_group(member) or not member.links.exists(name):
            return None
        kind = member.links.get_info(name).type
        if kind == h5py.h5l.TYPE_HARD:
            member = h5py.h5o.open(member, name)
            continue
        link, target = (
            f"{_name(member).rstrip('/')}/{os.fsdecode(name)}",
            member.links.get_val(name),
        )
        if kind != h5py.h5l.TYPE_SOFT:
            raise _elsewhere(link, "is a link to", target[0])
        hops.append(name)
        if len(hops) > MAX_DEPTH:
            raise DataError(f"{link!r} leads through more than {MAX_DEPTH} links. Remove it.")
        member = find(member, target.decode(errors="surrogateescape"), hops)
        if member is None:
            raise DataError(f"{link!r} is a link to {target!r}, which is not there. Remove it.")
    if is_dataset(member):
        _refuse_outside_storage(member)
    return member


def _refuse_outside_storage(dataset: Any) -> None:
    """This comes first, as even the shape of a virtual dataset may be looked up in other files."""
    settings = dataset.get_create_plist()
    if settings.get_layout() == library().h5d.VIRTUAL:
        source = settings.get_virtual_filename(0) if settings.get_virtual_count() else "nothing"
        raise _elsewhere(_name(dataset), "is a virtual dataset, made from", source)
    if settings.get_external_count():
        raise _elsewhere(_name(dataset), "keeps its values in", settings.get_external(0)[0])


def _elsewhere(name: str, relation: str, target: str | bytes) -> DataError:
    return DataError(
        f"{name!r} {relation} {os.fsdecode(target)!r}, but only the files in `paths` are read. "
        "Give the files that hold the data, or copy the data into this one."
    )


def _name(member: Any) -> str:
    return os.fsdecode(library().h5i.get_name(member))


def members_under(group: Any) -> Iterator[tuple[Names, Any]]:
    """Groups and datasets. Links can make a circle, or a great many paths, hence the limits."""
    pending: list[tuple[Names, Any]] = [((name,), group) for name in reversed(names_in(group))]
    for _ in range(MAX_MEMBERS):
        if not pending:
            return
        names, parent = pending.pop()
        member = find(parent, names[-1])
        if is_dataset(member):
            yield names, member
        elif is_group(member):
            if len(names) > MAX_DEPTH:
                raise DataError(
                    f"Expected at most {MAX_DEPTH} levels of groups, but {'/'.join(names)!r:.80} "
                    "is deeper. If a link leads back to its own group, remove it."
                )
            yield names, member
            pending += [((*names, name), member) for name in reversed(names_in(member))]
    if pending:
        raise DataError(f"Expected at most {MAX_MEMBERS:,} groups and datasets in an episode.")
