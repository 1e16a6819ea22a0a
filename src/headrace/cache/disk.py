"""`cache(path)`: the node, and the decision whether the file that is there will do.

At first need, the pipeline's fingerprint is compared with the one in the file. If they match and
the file's index is sound, it is mapped and nothing is computed. Otherwise a pre-pass runs the
pipeline and writes a new file (`disk_store`), which replaces the old one only when it is whole.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.cache import disk_store
from headrace.cache.disk_file import MappedFile, drafting
from headrace.cache.disk_runs import RunWriter
from headrace.cache.disk_values import ValueWriter
from headrace.cache.fingerprints import Fingerprint, fingerprint
from headrace.cache.memory import CACHE_FIELDS, Cache
from headrace.data.blocks import Block
from headrace.graph.interfaces import OfOneRank
from headrace.graph.node import Node
from headrace.graph.prepass import PrePass, origins_of
from headrace.storage.atomic import only_writer
from headrace.support.arguments import type_name
from headrace.support.tags import tagged

_OUT_OF_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@tagged("operators.disk_cache.node.DiskCache", CACHE_FIELDS)
class DiskCache(Cache):
    def __init__(self, parent: Node, folder: Any) -> None:
        super().__init__(parent)
        self.prepass = _Building(self.prepass.title, parent, _folder(folder) / _file_name(parent))


def _folder(given: Any) -> Path:
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(f"cache expected the path of a folder, but got {type_name(given)}.")
    if not path or "://" in path:
        raise ValueError(
            f"cache expected a local folder, as it maps its file, but got "
            f"{'a URL' if path else 'an empty path'}. For a cache in memory, give no path."
        )
    folder = Path(path).expanduser().absolute()
    if folder.is_file():
        raise NotADirectoryError(
            f"cache expected a folder, but {folder} is a file. Choose another."
        )
    return folder


def _file_name(node: Node) -> str:
    """Ranks that cache their own parts can share a folder."""
    while not isinstance(node, OfOneRank):
        sharded = [each for each in origins_of(node) if each.output.sharded]
        if not sharded:
            return "data.cache"
        node = sharded[0]
    return f"shard-{node.index}-of-{node.count}.cache"


class _BuiltMeanwhile(Exception):
    def __init__(self, store: disk_store.DiskStore) -> None:
        self.store = store


@tagged("operators.disk_cache.node._Building")
class _Building(PrePass[disk_store.DiskStore]):
    """A pass that has nothing to read if a file was made from the same things."""

    def __init__(self, title: str, node: Node, path: Path) -> None:
        super().__init__(title, node, self._build)
        self._path = path
        self._made_from: tuple[str, str] | None = None

    @property
    def node(self) -> Node | None:
        if self._made_from is None:
            with self._lock:
                if self._made_from is None and self._work is not None:
                    self._look_for_file(self._work[0])
        return super().node

    def _look_for_file(self, node: Node) -> None:
        made_from = fingerprint(node)
        if found := self._file_for(made_from):
            self._result, self._work = found, None
        self._made_from = made_from.files, made_from.code

    def _file_for(self, made_from: Fingerprint) -> disk_store.DiskStore | None:
        files, code, known = made_from
        if file := MappedFile.open(str(self._path)):
            with contextlib.suppress(*disk_store.DAMAGE):
                summary = json.loads(file.summary())
                if files == summary["origin"]["files"] and code in summary["origin"]["code"]:
                    found = disk_store.DiskStore(file, disk_store.classes_of(summary, known))
                    return found if found.index_is_sound() else None
        return None

    def _build(self, blocks: Iterator[Block]) -> disk_store.DiskStore:
        files, code = self._made_from or ("", "")

        def origin() -> dict[str, Any]:
            """A function may change what it captures, such as a memo, merely by running."""
            return {"files": files, "code": [code, fingerprint(self.made_from()).code]}

        def take_turn() -> None:
            """Frames take long and fill disks, so of several ranks only the first makes them."""
            turn.enter_context(only_writer(self._path))
            classes = fingerprint(self.made_from()).classes
            if found := self._file_for(Fingerprint(files, code, classes)):
                raise _BuiltMeanwhile(found)

        try:
            with contextlib.ExitStack() as turn, drafting(self._path) as draft:
                writer = ValueWriter(draft, RunWriter(draft, take_turn))
                store = disk_store.write(blocks, writer, self.total, origin)
            writer.runs.warn_of_failures()
            return store
        except _BuiltMeanwhile as built:
            return built.store
        except OSError as error:
            if error.errno in _OUT_OF_ROOM:
                error.add_note(
                    f"Raised while the cache {self._path} was built. Nothing of it is kept. Make "
                    "room there, or choose another folder."
                )
            raise
