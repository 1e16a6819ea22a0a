"""Values whose data lies in a `MemoryFile`, which may be far larger than they are.

An ordinary pickle of one has to stand alone, so it holds a copy of the data. But between a trainer,
its workers and its caches, which all have the file, the value travels as a reference.
"""

from __future__ import annotations

from typing import Any

from headrace.support.system.memory_file import MemoryFile, open_files


class FileView:
    """A subclass is made as `cls(file, *place)`, and its `__reduce__` gives the copy."""

    __slots__ = ()

    file: MemoryFile

    @property
    def place(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def by_reference(self, file: object) -> tuple[Any, ...]:
        """What to pickle. `file` loads as the file, or as its token in a process that has it."""
        return _view, (type(self), file, self.place)


def _view(kind: Any, file: MemoryFile | bytes, place: tuple[Any, ...]) -> Any:
    return kind(open_files[file] if isinstance(file, bytes) else file, *place)
