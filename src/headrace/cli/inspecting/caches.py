"""A cache on disk, read without the pipeline that made it."""

from __future__ import annotations

import dataclasses
import enum
import json
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.cli.inspecting.code import literal
from headrace.cli.inspecting.episodes import describe_episodes
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.reading import read_fields
from headrace.cli.inspecting.summary import Summary
from headrace.core.blocks import Block
from headrace.core.errors import DataError
from headrace.core.keys import Positions
from headrace.core.node import Node
from headrace.core.run import Run
from headrace.dataset import Indexed
from headrace.episodes.episode import Episode
from headrace.operators.disk_cache.files import VERSION, MappedFile
from headrace.operators.disk_cache.store import DAMAGE, Store
from headrace.sources import concat

_REBUILD = "Its pipeline will build it again."


def describe_cache(found: Found, summary: Summary, *, verify: bool) -> None:
    first = found.paths if isinstance(found.paths, str) else found.paths[0]
    summary.load = f"dataset = pipeline.cache({literal(str(Path(first).parent))})"
    summary.notes.append("A cache is read through the pipeline that made it.")
    dataset: Indexed[Any] = Indexed(_Stored(_opened(found.refs[0].path)))
    if len(found.refs) > 1:
        dataset = concat([Indexed(_Stored(_opened(ref.path))) for ref in found.refs])
    if len(dataset) and isinstance(dataset[0], Episode):
        describe_episodes(dataset, summary, verify=verify)
    else:
        read_fields(dataset, summary, verify=verify, knows_length=True)


def _opened(path: str) -> Store:
    file = MappedFile.open(path)
    if file is None:
        raise DataError(f"The cache {path} is cut short, or not of version {VERSION}. {_REBUILD}")
    try:
        names = json.loads(file.summary())["classes"]
        store = Store(file, [_stand_in(module, name) for module, name in names])
    except DAMAGE as error:
        raise DataError(f"The cache {path} is damaged: {error}. {_REBUILD}") from None
    if not store.index_is_sound():
        raise DataError(f"The index of the cache {path} does not match its checksum. {_REBUILD}")
    return store


class _Stored(Node):
    indexed = True

    def __init__(self, store: Store) -> None:
        super().__init__("cache")
        self._store = store

    def length(self) -> int:
        return len(self._store.keys)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._store.read(positions, run)


def _stand_in(module: str, name: str) -> type:
    """What a file names is never imported."""
    if (module, name) == ("collections", "OrderedDict"):
        return OrderedDict
    return dataclasses.make_dataclass(name.rpartition(".")[2], [])
