"""Gathers the members of one shard into samples."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

from headrace.core.errors import DataError
from headrace.formats.storage import Handle, compression_of, contents
from headrace.formats.webdataset import tar
from headrace.formats.webdataset.fields import MAX_INFLATED_BYTES, decoder_of

MAX_SAMPLE_BYTES = 2 << 30

Sample = dict[str, Any]
Found = tuple[int, int, Sample | DataError]
"""A sample's offset, about how many bytes it has, and the sample or what is wrong with it."""

_METADATA = re.compile(r"__[^/]*__($|/)")
_READ_WHOLE_BYTES = 1 << 20
_KEYS_WATCHED = 20_000


def is_compressed(file: Handle) -> bool:
    """A header goes first, as a member's name can look like a signature."""
    head = file.head()
    return not tar.is_header(head) and compression_of(head) is not None


def all_samples(file: Handle, *, decode: bool) -> Iterator[Found]:
    if not is_compressed(file):
        return samples_between(file, 0, file.stamp.size, decode=decode)
    members = tar.members(contents(file), 0, limit=MAX_INFLATED_BYTES, to_end=True)
    return _Shard(file, decode, compressed=True).samples(members, 0)


def samples_between(
    file: Handle, start: int, stop: int, *, decode: bool, contents: bool = True
) -> Iterator[Found]:
    """Of a plain shard, between the offsets of samples. Without `contents`, members are empty."""
    stream: io.BufferedIOBase
    if stop - start <= _READ_WHOLE_BYTES:
        stream = io.BytesIO(file.read(start, stop - start))
    elif not (contents or file.ref.remote):
        stream = io.BufferedReader(file.seekable())  # a small buffer, to hop from header to header
        stream.seek(start)
    else:
        stream = file.stream(start, stop)
    to_end = stop == file.stamp.size
    members = tar.members(stream, start, limit=MAX_SAMPLE_BYTES, to_end=to_end, contents=contents)
    return _Shard(file, decode, compressed=False).samples(members, start)


class _Shard:
    def __init__(self, file: Handle, decode: bool, *, compressed: bool) -> None:
        self._file = file
        self._decode = decode
        self._compressed = compressed
        self._seen: dict[str, str] | None = {}
        """Of each key so far, while looking for samples whose members lie apart."""

    def samples(self, members: Iterator[tar.Member], start: int) -> Iterator[Found]:
        """A fault ends them. It takes the place of the sample before, which may not be whole."""
        limit = MAX_INFLATED_BYTES if self._compressed else MAX_SAMPLE_BYTES
        key, twice, passed, weight = None, None, None, 0
        sample: Sample = {}
        try:
            for offset, name, size, data in members:
                folder, slash, base = name.rpartition("/")
                stem, dot, field = base.partition(".")
                # Hidden files include the ._ ones in which macOS keeps attributes.
                if not (stem and dot) or (name[0] == "_" and _METADATA.match(name)):
                    passed = passed or (name if stem else None)
                    continue
                field, stem = field.lower(), folder + slash + stem
                if stem != key:
                    if key is not None:
                        yield start, weight, self._finished(sample, start, twice)
                    key, twice, start, weight = stem, None, offset, 0
                    sample = {"__key__": key, "__url__": self._file.path}
                twice = name if field in sample else twice
                sample[field] = data
                if (weight := weight + size + 512) > limit + 512:
                    raise tar.Fault(offset, f"the sample is over the limit of {limit:,} bytes.")
        except tar.Fault as fault:
            self._file.check_unchanged()
            yield start, 0, self._error(fault.offset, key, fault.problem)
        except DataError as error:  # from the decompressor
            self._file.check_unchanged()
            if not self._compressed:
                raise
            yield start, 0, error
        else:
            if key is not None:
                yield start, weight, self._finished(sample, start, twice)
            elif passed:
                problem = f"expected members named as KEY.FIELD, but all are like {passed!r}."
                yield start, 0, self._error(0, None, problem)

    def _finished(self, sample: Sample, offset: int, twice: str | None) -> Sample | DataError:
        key = sample["__key__"]
        if twice:
            problem = f"{twice!r} repeats a field, whatever its case. Remove or rename one."
            return self._error(offset, key, problem)
        if self._seen is not None:
            self._watch_order(self._seen, sample)
        if self._decode:
            for field, data in sample.items():
                if decode := decoder_of(field):
                    try:
                        sample[field] = decode(data)
                    except (ImportError, MemoryError):
                        raise
                    except Exception as error:
                        problem = (
                            f"its field {field!r} cannot be decoded: {error!s:.200}. Correct it, "
                            "or pass decode=False to get the bytes."
                        )
                        return self._error(offset, key, problem)
        return sample

    def _watch_order(self, seen: dict[str, str], sample: Sample) -> None:
        """The format lets a key come back, so this is no error."""
        key = sample["__key__"]
        before = seen.setdefault(key, next(reversed(sample)))
        if before not in sample:
            warnings.warn(
                f"In {self._file.path}, the members of {key!r} are not adjacent, so they come as "
                "separate samples. Make the archive again with tar --sort=name.",
                stacklevel=1,
            )
        if before not in sample or len(seen) > _KEYS_WATCHED:
            self._seen = None

    def _error(self, offset: int, key: str | None, problem: str) -> DataError:
        sample = "" if key is None else f" sample {key!r},"
        place = f"byte offset {offset}{' once decompressed' * self._compressed}"
        return DataError(f"{self._file.path},{sample} {place}: {problem}")
