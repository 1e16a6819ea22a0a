"""The trainer's store of large buffers, in memory files that all workers map.

A pass offers each buffer under a key that holds its digest, and `keep` then writes the new ones. No
file is changed once it is written, so a worker can still read an earlier snapshot's blobs.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.executors.program.manifest import BlobExtent, Key
from headrace.support.system.memory_file import MemoryFile

# Each file costs every process a descriptor.
MOST_FILES = 4

# A file of which less is still in use is given up, and its blobs move to the next one.
LEAST_USED_SHARE = 0.5


class BlobStore:
    def __init__(self) -> None:
        self.files: dict[bytes, MemoryFile] = {}
        self._extents: dict[Key, BlobExtent] = {}
        self._sizes: Counter[bytes] = Counter()
        self._offered: dict[Key, Any] = {}

    def offer(self, key: Key, data: Any) -> Key:
        """`data` is a buffer or an array. It is not looked at if a blob of that key is here."""
        if key not in self._extents:
            self._offered[key] = data
        return key

    def keep(self, keys: Iterable[Key]) -> dict[Key, BlobExtent]:
        """Writes those among `keys` that are new, and forgets all other blobs."""
        offered, self._offered = self._offered, {}
        keys = list(keys)
        extents = {key: self._extents[key] for key in keys if key in self._extents}
        new = {key: offered[key] for key in keys if key in offered}
        if new:
            new |= self._to_move(extents)
            file = MemoryFile()
            self.files[file.token] = file
            for key, data in new.items():
                plain = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
                extents[key] = BlobExtent(file.token, file.append(plain), len(plain))
                self._sizes[file.token] += len(plain)
        used = {extent.file for extent in extents.values()}
        self.files = {token: file for token, file in self.files.items() if token in used}
        self._sizes = Counter({token: self._sizes[token] for token in used})
        self._extents = extents
        return extents

    def _to_move(self, extents: dict[Key, BlobExtent]) -> dict[Key, Any]:
        """The blobs of files that are mostly unused, and of the smallest if there are too many."""
        used: Counter[bytes] = Counter()
        for extent in extents.values():
            used[extent.file] += extent.size
        largest = {token for token, _ in used.most_common(MOST_FILES - 1)}
        views = {
            token: self.files[token].view()
            for token, size in used.items()
            if token not in largest or size < LEAST_USED_SHARE * self._sizes[token]
        }
        return {
            key: views[file][offset : offset + size]
            for key, (file, offset, size) in extents.items()
            if file in views
        }
