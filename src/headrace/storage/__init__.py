"""How every reader finds and opens files, whether local or behind an fsspec URL.

    options = remote_options(storage_options, local_cache, local_cache_size)
    refs = resolve(paths, options)               # a FileRef for each match, sorted
    folder = locate(dir, options)                # one place, taken literally: folder / "name"

A `FileRef` is small, hashable and picklable. `str(ref)` has no credentials, so it is what errors,
states and cache keys use; `file_sizes(refs)` is what a source's `size()` returns. `ref.stamp()` is
the file's size and version. A remote file's is fixed when it is resolved, and costs no request.

    with ref.open(stamp) as file:                # a FileHandle. Without a stamp: the version of now
        file.read(offset, count)                 # short only at the end of the file
        file.read_ranges([(offset, count), ...]) # remote ones are fetched at once
        file.read_ahead(start, stop)             # a promise to read this span in order
        file.seekable()                          # a file object for Arrow, FFmpeg or HDF5
        file.stream(start, stop)                 # a buffered one, fetched ahead of need
        compression_of(file.head())              # "GZIP", "ZLIB", "BZIP2", "XZ", "ZSTD" or None
        contents(file)                           # `stream()`, decompressed if it is compressed
        file.check_unchanged()                   # after reading, and before trusting what was read

Reading another version than the stamp's is a `DataError`, and so is a compressed stream that is
cut, damaged or a bomb (see `compression`). A remote read is retried with back-off and then raises
`Unreachable`. It never comes back short, so a cut download cannot pass for the end of a file. Do
not turn `Unreachable` into a `DataError`: the data may be sound.

A remote request costs tens of milliseconds, so where `ref.remote` is true, read large pieces.
`with holding(spans)` fetches them at once for any reads in its block. `network/` has the details.

Files are written through `atomic`.
"""

from headrace.storage.compression import are_compressed, compression_of, contents
from headrace.storage.network.remote import FileSpan, holding
from headrace.storage.network.stores import StorageOptions, Unreachable
from headrace.storage.options import AnyOptions, CacheFolder, remote_options
from headrace.storage.patterns import Paths, locate, resolve, stamp_all
from headrace.storage.refs import FileHandle, FileRef, Stamp, advice, file_sizes

__all__ = [
    "AnyOptions",
    "CacheFolder",
    "FileHandle",
    "FileRef",
    "FileSpan",
    "Paths",
    "Stamp",
    "StorageOptions",
    "Unreachable",
    "advice",
    "are_compressed",
    "compression_of",
    "contents",
    "file_sizes",
    "holding",
    "locate",
    "remote_options",
    "resolve",
    "stamp_all",
]
