"""Opens one array with the zarr library, whose versions 2 and 3 want unlike kinds of store."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

from headrace.episodes.zarr.codecs import library
from headrace.support.errors import DataError

Fetch = Callable[[str, slice | None], bytes | None]
"""Gives a file of the array, or a part of it, by its key. None if there is no such file."""


def open_array(fetch: Fetch, zarr_format: int, is_remote: bool) -> Any:
    zarr = library()
    if not zarr.__version__.startswith("2."):
        return zarr.open_array(_store_of_3()(fetch, is_remote), mode="r", zarr_format=zarr_format)
    if zarr_format != 2:
        raise DataError(
            f"It is in Zarr's format 3, which zarr {zarr.__version__} cannot read. "
            "Run: pip install 'zarr>=3'."
        )
    return zarr.Array(_StoreOf2(fetch), read_only=True)


def _unsupported(*_: object) -> NoReturn:
    raise NotImplementedError("This store only reads by key.")


class _StoreOf2(MutableMapping[str, bytes]):
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    def __getitem__(self, key: str) -> bytes:
        if (data := self._fetch(key, None)) is None:
            raise KeyError(key)
        return data

    def __contains__(self, key: object) -> bool:
        """zarr asks this before each read, and copes with a `KeyError` only where it is false."""
        return self._fetch(str(key), slice(0)) is not None

    def __iter__(self) -> Iterator[str]:
        _unsupported()

    __len__ = __setitem__ = __delitem__ = _unsupported


@functools.cache
def _store_of_3() -> Any:
    base: Any = library().abc.store.Store

    class StoreOf3(base):  # type: ignore[misc]
        supports_writes = supports_deletes = supports_listing = supports_partial_writes = False

        def __init__(self, fetch: Fetch, is_remote: bool) -> None:
            super().__init__(read_only=True)
            self._is_remote = is_remote
            self._fetch = fetch

        def __eq__(self, other: object) -> bool:
            return self is other

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            fetch = functools.partial(self._fetch, key, _as_slice(byte_range))
            # All reads of the process share zarr's event loop, so it must not wait for a server.
            data = await asyncio.to_thread(fetch) if self._is_remote else fetch()
            return None if data is None else prototype.buffer.from_bytes(data)

        exists = get_partial_values = set = set_partial_values = delete = _unsupported
        list = list_dir = list_prefix = _unsupported

    return StoreOf3


def _as_slice(request: Any) -> slice | None:
    if hasattr(request, "suffix"):
        return slice(-request.suffix, None)
    if hasattr(request, "offset"):
        return slice(request.offset, None)
    return None if request is None else slice(request.start, request.end)
