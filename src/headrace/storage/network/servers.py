"""HTTP and S3, whose replies tell which range and version they hold. fsspec's own reads drop that.

An HTTP server that serves no ranges gives the whole file, which then waits in a temporary one.
"""

import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from headrace.storage.network.stores import Modified, RemoteStore, Unreachable, version_of
from headrace.storage.refs import Stamp
from headrace.support.bounded_cache import BoundedCache

T = TypeVar("T")

SILENT_SECONDS = 60.0
"""How long an HTTP server may send nothing before the attempt counts as failed."""

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_WHOLE_FILES_KEPT = 8
_HEAD_BYTES = 1 << 14  # A look at so much of the start does not download the whole file.


def _finished(system: Any, request: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    from fsspec.asyn import sync

    result: T = sync(system.loop, request, *arguments)
    return result


class _WholeFile:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        self.file.close()

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self.file.fileno(), stop - start, start)


_whole_files: BoundedCache[_WholeFile] = BoundedCache(_WHOLE_FILES_KEPT)


class HttpStore(RemoteStore):
    def url_of(self, key: str) -> str:
        return key

    def join(self, key: str, name: str) -> str:
        folder, mark, query = key.partition("?")
        return f"{folder.rstrip('/')}/{quote(name)}{mark}{query}"

    def _glob(self, pattern: str) -> Any:
        """By default, the files of an index page that failed would be left out."""
        return self.system.glob(pattern, detail=True, on_error="raise")

    def _stamp(self, key: str) -> Stamp:
        """It asks with GET and not HEAD, since a signed URL is good for one method only."""
        return _finished(self.system, self._get, key, None, 0, 1)[0]

    def _fetch(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        if whole := _whole_files.find((self, key, stamp)):
            return whole.read(start, stop)
        return _finished(self.system, self._get, key, stamp, start, stop)[1]

    async def _get(
        self, key: str, expected: Stamp | None, start: int, stop: int
    ) -> tuple[Stamp, bytes]:
        import aiohttp

        system = self.system
        options = dict(system.kwargs)
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options["headers"] = {**options.get("headers", {}), **wanted}
        if "timeout" not in system.client_kwargs:
            patience = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
            options.setdefault("timeout", patience)
        session = await system.set_session()
        # A server may label a .gz file as encoded. Its sizes and ranges are still of those bytes.
        async with session.get(system.encode_url(key), auto_decompress=False, **options) as reply:
            if reply.status != 416:  # which is right for the first byte of an empty file
                reply.raise_for_status()
            version = version_of(reply.headers)
            if reply.status not in (206, 416):
                return await self._get_whole(key, reply, expected, start, stop)
            size = size_in_range(reply.headers, start if reply.status == 206 else None)
            stamp = Stamp(size, version)
            _check(stamp, expected)
            return stamp, await reply.read() if reply.status == 206 else b""

    async def _get_whole(
        self, key: str, reply: Any, expected: Stamp | None, start: int, stop: int
    ) -> tuple[Stamp, bytes]:
        version = version_of(reply.headers)
        if reply.content_length is not None:
            _check(stamp := Stamp(reply.content_length, version), expected)
            if stop <= min(_HEAD_BYTES, stamp.size):
                return stamp, (await reply.content.readexactly(stop))[start:]
        elif "chunked" not in reply.headers.get("Transfer-Encoding", "").lower():
            raise Unreachable(
                f"The server of {self._name(key)} does not say how long its reply is, so a cut "
                "download would look complete. Download the file, and give its path."
            )
        whole = _WholeFile()
        async for chunk in reply.content.iter_any():
            whole.file.write(chunk)
        whole.file.flush()
        _check(stamp := Stamp(whole.file.tell(), version), expected)
        return stamp, _whole_files.put((self, key, stamp), whole).read(start, stop)


class S3Store(RemoteStore):
    def _fetch(self, key: str, stamp: Stamp, start: int, stop: int) -> bytes:
        try:
            return _finished(self.system, self._get, key, stamp, start, stop)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise Modified from None
            raise

    async def _get(self, key: str, expected: Stamp, start: int, stop: int) -> bytes:
        system = self.system
        bucket, name, version = system.split_path(key)
        options = {"Bucket": bucket, "Key": name, "Range": f"bytes={start}-{stop - 1}"}
        options |= system.req_kw | ({"VersionId": version} if version else {})
        reply = await system._call_s3("get_object", **options)
        try:
            size = reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"]
            _check(Stamp(int(size), version_of(reply)), expected)
            return bytes(await reply["Body"].read())
        finally:
            reply["Body"].close()


def size_in_range(headers: Mapping[str, str], start: int | None) -> int:
    """The whole file's, from a reply that should hold a range from `start`, or no range."""
    told = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "bytes */0"))
    if told is None or (start is not None and int(told[1] or -1) != start):
        raise ConnectionError("the reply holds another range than the one asked for")
    return int(told[2])


def _check(stamp: Stamp, expected: Stamp | None) -> None:
    if expected and stamp != expected:
        raise Modified(stamp.size)
