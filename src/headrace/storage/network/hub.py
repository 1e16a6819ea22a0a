"""The Hugging Face Hub, which limits how many requests its API takes from a user.

Its own file system reads 5 MB past each range, and to check a file's version through it lists that
file's whole folder. Each download names its commit, though, so one listing serves for all of those.
"""

import importlib
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from headrace.storage.network.servers import SILENT_SECONDS, size_in_range
from headrace.storage.network.stores import Modified, RemoteStore, stamp_from
from headrace.storage.refs import Stamp
from headrace.support.bounded_cache import BoundedCache

T = TypeVar("T")

_FILES_KEPT = 200_000

_listings: BoundedCache[dict[str, Stamp | None]] = BoundedCache(_FILES_KEPT, lambda d: len(d) + 1)
_urls: BoundedCache[str] = BoundedCache(_FILES_KEPT)


_asking = threading.RLock()
"""The threads that need one listing wait for the first."""


def _after_fork() -> None:
    global _asking
    _asking = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _kept(cache: BoundedCache[T], key: Hashable, ask: Callable[[], T]) -> T:
    if (known := cache.find(key)) is not None:
        return known
    with _asking:
        return cache.get(key, ask)


class HubStore(RemoteStore):
    def _stamp(self, key: str) -> Stamp | None:
        return self._stamp_at(key, None)

    def _stamp_at(self, key: str, commit: str | None) -> Stamp | None:
        """Uses a listing that is at least as new as `commit`, or with None any that it has."""
        folder, _, name = key.rpartition("/")
        if key.count("/") < 2 + key.startswith(("datasets/", "spaces/", "buckets/")):
            return None  # a repository
        return _kept(_listings, (self, folder, commit), lambda: self._list(folder)).get(name)

    def _list(self, folder: str) -> dict[str, Stamp | None]:
        found = self.system.ls(folder, detail=True, refresh=True)
        return {info["name"].rpartition("/")[2]: stamp_from(info) for info in found}

    def _listed_stamp(self, info: Mapping[str, Any]) -> Stamp | None:
        return stamp_from(info)

    def _fetch(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        utils: Any = importlib.import_module("huggingface_hub.utils")
        url = _kept(_urls, (self, key), lambda: self.system.url(key))
        headers = utils.build_hf_headers(token=self.system.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        reply = utils.get_session().get(url, headers=headers, timeout=SILENT_SECONDS)
        if reply.status_code == 416:
            raise Modified
        reply.raise_for_status()
        # The Hub redirects to a store of large files, which knows no commits. Nor has a bucket any.
        told = [each.headers for each in (*reply.history, reply)]
        names = "X-Repo-Commit", "X-Linked-Etag", "ETag"
        commit = next((each[name] for name in names for each in told if name in each), None)
        now = self._stamp_at(key, commit) if commit else super()._stamp(key)
        is_whole = reply.status_code == 200
        size = len(reply.content) if is_whole else size_in_range(reply.headers, start)
        if now != stamp or size != stamp.size:
            raise Modified(size)
        return bytes(reply.content[start:stop] if is_whole else reply.content)
