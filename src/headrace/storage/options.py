"""A reader's options for remote files, as the one value that `resolve` and `locate` take."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from headrace.storage.network.local_cache.cache import LocalCache
from headrace.storage.network.stores import StorageOptions

CacheFolder: TypeAlias = str | os.PathLike[str] | None


class RemoteOptions(NamedTuple):
    fsspec: dict[str, Any]
    cache: LocalCache | None


AnyOptions: TypeAlias = RemoteOptions | StorageOptions


def remote_options(
    storage_options: StorageOptions, local_cache: CacheFolder, local_cache_size: int | str
) -> RemoteOptions:
    cache = LocalCache.checked(local_cache, local_cache_size)
    return checked_options(storage_options)._replace(cache=cache)


def checked_options(options: object) -> RemoteOptions:
    if isinstance(options, RemoteOptions):
        return options
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(
            "Expected storage_options to be a dict of fsspec's options, such as {'anon': True}, "
            f"but got {type(options).__name__}."
        )
    return RemoteOptions(dict(options or {}), None)
