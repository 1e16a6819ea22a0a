"""The paths of files, as a dataset."""

from __future__ import annotations

from headrace.api.dataset import Indexed
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.operators.sources import Items
from headrace.storage import FileRef, Paths, StorageOptions, resolve
from headrace.storage.local import LocalRef
from headrace.storage.network.credentials import without_secrets
from headrace.support.system.file_version import FileVersion
from headrace.support.tags import tagged


def files(paths: Paths, *, storage_options: StorageOptions = None) -> Indexed[str]:
    """The absolute path, or the URL, of each file that `paths` matches. No file is opened.

    `paths` is a path, a glob (`**` descends into folders), a brace range or list such as
    `"part-{000..127}.jpg"`, an fsspec URL with any of these, or a list of them. The matches of each
    are sorted, and having none is an error. `storage_options` go to fsspec.

    >>> from pathlib import Path
    >>> for name in ("b.jpg", "a.jpg", "notes.txt"):
    ...     Path(name).touch()
    >>> [Path(path).name for path in hr.files("*.jpg")]
    ['a.jpg', 'b.jpg']
    """
    return Indexed(_FilePaths(resolve(paths, storage_options)))


@tagged("formats.files._Files")
class _FilePaths(DivisibleByFiles, Items):
    def __init__(self, refs: list[FileRef]) -> None:
        super().__init__("files", [ref.address for ref in refs])
        self._remote = [ref for ref in refs if ref.remote]

    def file_count(self) -> int:
        return len(self._items)

    def only_files(self, chosen: slice) -> _FilePaths:
        remote = {ref.address: ref for ref in self._remote}
        return _FilePaths([remote.get(path) or LocalRef(path) for path in self._items[chosen]])

    def file_paths(self) -> list[str]:
        return list(map(without_secrets, self._items) if self._remote else self._items)

    def made_from(self) -> object:
        return [FileVersion.of(path) for path in self._items], self._remote
