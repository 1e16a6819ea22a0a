"""An fsspec file system, with bounded retries and with credentials kept out of its errors.

A request that may pass on a second try is made up to `ATTEMPTS` times, with growing pauses, and
then raises `Unreachable`. When a server asks for a pause, all threads of the process keep it. A
fetch gives every byte of its range, from the version of the file that was asked for, or raises.

Background requests share one pool of threads in each process. None of them may wait for another,
or a full pool would deadlock.
"""

import contextlib
import os
import random
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias, TypeVar

from headrace.storage.network.credentials import describe_error, without_secrets
from headrace.storage.network.local_cache.cache import LocalCache
from headrace.storage.network.local_cache.names import name_of
from headrace.storage.network.replies import seconds_to_wait, status_of
from headrace.storage.refs import FileRef, Stamp, changed
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError, HeadraceError
from headrace.support.extras import require
from headrace.support.system.threads import ThreadPool

T = TypeVar("T")
StorageOptions: TypeAlias = Mapping[str, Any] | None

ATTEMPTS = 7
FIRST_PAUSE_SECONDS = 0.25
"""It doubles with each attempt, and a random part of up to half is left out."""

LONGEST_PAUSE_SECONDS = 600
"""A server that asks for more has closed a quota, which the user should hear of."""

REQUESTS_AT_ONCE = 16
_KEPT_CONNECTIONS = 256

_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "sha", "md5Hash", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modificationTime", "created"),
)
NO_VERSION = 0
"""What `version_of` gives where a server tells none of those."""

_PASSING_STATUSES = (408, 425, 429)


class Unreachable(HeadraceError):
    """A server did not give what was asked of it. That says nothing of the data, so it is no
    `DataError`, nor an `OSError`, which the readers of Parquet, video and HDF5 take for damage."""


class Modified(Exception):
    """The server has another version of the file, with this size if it says."""

    def __init__(self, size: int | None = None) -> None:
        self.size = size


class RemoteStore:
    """Travels as its URL and options. Each process makes its own connections."""

    def __init__(
        self,
        url: str,
        options: dict[str, Any],
        token: bytes | None = None,
        cache: LocalCache | None = None,
    ) -> None:
        self._url = url
        self._options = options
        self._token = token or os.urandom(12)
        self._cache = cache

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._url, self._options, self._token, self._cache)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and other._token == self._token

    def __hash__(self) -> int:
        return hash(self._token)

    @property
    def system(self) -> Any:
        return _connections.get(self._token, self._connect)[0]

    @property
    def root(self) -> str:
        """The key of the URL that this store was made for."""
        return _connections.get(self._token, self._connect)[1]

    def _connect(self) -> tuple[Any, str]:
        fsspec = require("fsspec", extra="remote", purpose="Reading from a URL")
        try:
            system, root = fsspec.core.url_to_fs(self._url, **self._options)
        except Exception as error:
            kind = type(error) if type(error) in (ImportError, FileNotFoundError) else ValueError
            told = describe_error(error, self._url, self._options)
            fault = kind(f"{without_secrets(self._url)} cannot be opened: {told}")
        else:
            return system, root
        raise fault

    def url_of(self, key: str) -> str:
        first, chained, rest = self._url.partition("::")
        root, first = self.root.strip("/"), first.rstrip("/")
        if not first.endswith(root) or "://" not in first:
            return str(self.system.unstrip_protocol(key))
        start = first.removesuffix(root) if root else self._url.partition("::")[0]
        return f"{start}{key.lstrip('/')}{chained}{rest}"

    def join(self, key: str, name: str) -> str:
        return f"{key.rstrip('/')}/{name}" if key else name

    def stamp(self, key: str) -> Stamp | None:
        with contextlib.suppress(FileNotFoundError):
            return self.retrying(key, self._stamp, key)
        return None

    def _stamp(self, key: str) -> Stamp | None:
        self.system.invalidate_cache()
        return stamp_from(self.system.info(key))

    def glob(self, pattern: str) -> dict[str, Stamp | None]:
        """The files that match. A listing may leave their stamps to be asked for."""
        self.system.invalidate_cache()
        try:
            found = self.retrying(pattern, self._glob, pattern)
        except FileNotFoundError:
            return {}
        files = ((key, info) for key, info in found.items() if info["type"] != "directory")
        return {key: self._listed_stamp(info) for key, info in files}

    def _listed_stamp(self, info: Mapping[str, Any]) -> Stamp | None:
        """A time, unlike a tag, may be spelled otherwise than when it is asked for."""
        return stamp_from(info) if info.get("ETag") or info.get("etag") else None

    def _glob(self, pattern: str) -> Any:
        return self.system.glob(pattern, detail=True)

    def entries(self, key: str) -> dict[str, bool]:
        self.system.invalidate_cache()
        try:
            found = self.retrying(key, lambda: self.system.ls(key, detail=True))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}
        named = ((info["name"].rstrip("/"), info["type"] == "directory") for info in found)
        return {name.rpartition("/")[2]: kind for name, kind in named if name != key.rstrip("/")}

    def fetch(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """All of these bytes, from the version with `stamp`."""
        if (cache := self._cache) is None:
            return self._download(key, stamp, start, stop)
        if stamp.version == NO_VERSION:
            cache.warn_once(
                "no version",
                f"{self._name(key)} is not kept in the local cache, since its server gives no ETag "
                "or time of modification, by which to tell when it is replaced. Have the server "
                "send one, or download the files.",
            )
            return self._download(key, stamp, start, stop)
        name = name_of(self.url_of(key), self._options, stamp)
        return cache.read(name, stamp.size, start, stop, partial(self._download, key, stamp))

    def _download(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        try:
            return self.retrying(key, self._fetch_whole, key, stamp, start, stop)
        except Modified as modified:
            raise changed(self._name(key), stamp, modified.size) from None
        except FileNotFoundError:
            raise DataError(f"{self._name(key)} was deleted after it was first read.") from None

    def _fetch_whole(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        data = self._fetch(key, stamp, start, stop)
        if len(data) != stop - start:
            raise ConnectionError(f"{len(data):,} bytes came of the {stop - start:,} asked for")
        return data

    def _fetch(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """fsspec does not tell which version it read, so that takes a second request."""
        # A system with no ranged read of its own opens a file, which would read megabytes ahead.
        options = {} if self.system.async_impl else {"cache_type": "none"}
        try:
            return bytes(self.system.cat_file(key, start, stop, **options))
        finally:
            if (now := self._stamp(key)) != stamp:
                raise Modified(now.size if now else None)

    def retrying(self, key: str, request: Callable[..., T], *arguments: Any) -> T:
        """What this raises has no cause or context, since those quote URLs and headers."""
        self.system  # noqa: B018 (a failure to connect is no passing one)
        server = tuple(self._url.split("/")[:3:2])
        for attempt in range(1, ATTEMPTS + 1):
            while (left := _closed_until.get(server, 0) - time.monotonic()) > 0:
                time.sleep(left)
            try:
                return request(*arguments)
            except (Modified, HeadraceError):
                raise
            except Exception as error:
                kind, asked = _lasting(error), seconds_to_wait(error)
                told = describe_error(error, self._url, self._options)
            if kind or attempt == ATTEMPTS:
                break
            if asked > LONGEST_PAUSE_SECONDS:
                raise Unreachable(
                    f"{self._name(key)} cannot be read: {told}. Its server asks for a pause of "
                    f"{asked:,.0f} seconds. Try again then, or download the files."
                )
            if asked:  # which holds for the other threads too
                _closed_until[server] = max(_closed_until.get(server, 0), time.monotonic() + asked)
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1))
        name = self._name(key)
        if kind is None:
            raise Unreachable(
                f"{name} could not be read in {ATTEMPTS} attempts. The last ended with: {told}. "
                "Check the address and the network."
            )
        if kind is FileNotFoundError:
            raise FileNotFoundError(f"There is no file {name}.")
        raise kind(f"{name} cannot be read: {told}. Check the address and storage_options.")

    def _name(self, key: str) -> str:
        return without_secrets(self.url_of(key))


def stamp_from(info: Mapping[str, Any]) -> Stamp | None:
    if info["type"] == "directory" or info.get("size") is None:
        return None
    return Stamp(int(info["size"]), version_of(info))


def version_of(fields: Mapping[str, Any]) -> int:
    told = next((fields[name] for name in _VERSION_FIELDS if fields.get(name)), "")
    return zlib.crc32(str(told).removeprefix("W/").strip('"').encode(errors="replace"))


def _lasting(error: Exception) -> type[Exception] | None:
    """What to raise at once, if trying again cannot help."""
    status = status_of(error)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError
    if "Credentials" in type(error).__name__:
        return PermissionError
    if isinstance(status, int) and 400 <= status < 500 and status not in _PASSING_STATUSES:
        return Unreachable
    if isinstance(error, NotADirectoryError | IsADirectoryError):
        return type(error)
    misuse = isinstance(error, TypeError | ValueError | NotImplementedError)
    return ValueError if misuse or "ParamValidation" in type(error).__name__ else None


def in_background(request: Callable[..., T], *arguments: Any) -> Future[T]:
    """`request` must not wait for another one."""
    return _pool.get(None, _new_pool).submit(request, *arguments)


def _new_pool() -> ThreadPool:
    """The standard library's would hold up the exit until its retries were over."""
    return ThreadPool(REQUESTS_AT_ONCE, lambda: None, "headrace-fetch")


def for_each(ask: Callable[[FileRef], T], refs: Sequence[FileRef]) -> list[T]:
    """Servers are asked many at a time. `ask` may `read`, but not ahead or in ranges."""
    if not any(ref.remote for ref in refs):
        return list(map(ask, refs))
    asked = [in_background(ask, ref) for ref in refs]
    try:
        return [answer.result() for answer in asked]
    finally:
        for answer in asked:
            answer.cancel()


_closed_until: dict[tuple[str, ...], float] = {}  # by protocol and host
_jitter = random.SystemRandom()  # the global generator is the user's, and may be seeded alike
_connections: BoundedCache[tuple[Any, str]] = BoundedCache(_KEPT_CONNECTIONS)
_pool: BoundedCache[ThreadPool] = BoundedCache(1)  # emptied at a fork
