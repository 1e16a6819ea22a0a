"""A cache on disk, read without the pipeline that made it."""

import dataclasses
import enum
import json
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.api.dataset import Indexed
from headrace.api.sources import concat
from headrace.cache.disk_file import VERSION, MappedFile
from headrace.cache.disk_store import DAMAGE, DiskStore
from headrace.cache.disk_values import NoEnumeration
from headrace.cli.inspecting.code import literal
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.formats.episodes import describe_episodes
from headrace.cli.inspecting.reading import read_fields
from headrace.cli.inspecting.summary import Summary
from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions
from headrace.episodes.episode import Episode
from headrace.graph.access import RandomAccess
from headrace.graph.context.run import Run
from headrace.support.errors import DataError

_REBUILD = "Its pipeline will build it again."


def describe_cache(found: Found, summary: Summary, *, verify: bool) -> None:
    first = found.paths if isinstance(found.paths, str) else found.paths[0]
    summary.load = f"dataset = pipeline.cache({literal(str(Path(first).parent))})"
    summary.notes.append("A cache is read through the pipeline that made it.")
    dataset: Indexed[Any] = Indexed(_CacheFile(found.refs[0].path))
    if len(found.refs) > 1:
        dataset = concat([Indexed(_CacheFile(ref.path)) for ref in found.refs])
    if len(dataset) and isinstance(dataset[0], Episode):
        describe_episodes(dataset, summary, verify=verify)
    else:
        read_fields(dataset, summary, verify=verify, knows_length=True)


class _CacheFile(RandomAccess):
    """What a file names is never imported, so each class has a stand-in."""

    def __init__(self, path: str) -> None:
        super().__init__("cache")
        file = MappedFile.open(path)
        if file is None:
            raise DataError(
                f"The cache {path} is cut short, or of a later version than {VERSION}. {_REBUILD}"
            )
        try:
            names = json.loads(file.summary())["classes"]
            self._classes = [_container(number, *each) for number, each in enumerate(names)]
            self._store = DiskStore(file, self._classes)
        except DAMAGE as error:
            raise DataError(f"The cache {path} is damaged: {error}. {_REBUILD}") from None
        if not self._store.index_is_sound():
            raise DataError(f"The index of the cache {path} fails its checksum. {_REBUILD}")

    def length(self) -> int:
        return len(self._store.keys)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        done = 0
        for block in self._store.read(positions, run):
            if isinstance(block, Failure) and self._found_enumeration(block.error):
                yield from self.read(positions[done:], run)
                return
            done += len(block)
            yield block

    def _found_enumeration(self, error: BaseException) -> bool:
        """Only a failed read tells that a class is an enumeration. This swaps its stand-in."""
        if not isinstance(error.__cause__, NoEnumeration):
            return False
        self._classes[error.__cause__.number] = Enumeration
        return True


def _container(number: int, module: str, name: str) -> type:
    if (module, name) == ("collections", "OrderedDict"):
        return OrderedDict
    return dataclasses.make_dataclass(f"Class{number}", [])


class Enumeration(enum.Enum):
    ANY = object()

    @classmethod
    def _missing_(cls, value: object) -> Any:
        member = object.__new__(cls)
        member._name_, member._value_ = "", value
        return member

    def __str__(self) -> str:
        return f"the member for {self._value_!r}"
