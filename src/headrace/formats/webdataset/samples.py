"""Gathers the members of one shard into samples."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from headrace.formats.webdataset import tar
from headrace.formats.webdataset.fields import MAX_INFLATED_BYTES, decoder_of
from headrace.storage import FileHandle, compression_of, contents
from headrace.support.errors import DataError

MAX_SAMPLE_BYTES = 2 << 30

Sample = dict[str, Any]
FoundSample = tuple[int, int, Sample | DataError]
"""A sample's offset, about how many bytes it has, and the sample or what is wrong with it."""

_METADATA = re.compile(r"__[^/]*__($|/)")
_OWN_FIELDS = frozenset({"__key__", "__url__"})
_READ_WHOLE_BYTES = 1 << 20
_KEYS_WATCHED = 20_000
_FIRST_SAMPLES, _KEYS_CHECKED_AT_ONCE = 4, 2_000

_REPEATED = "{!r} repeats a field, whatever its case. Remove or rename one."
_LINKED = (
    "{!r} is a link, which holds no data. Make the archive again with tar --dereference "
    "--hard-dereference."
)


def is_compressed(file: FileHandle) -> bool:
    """A header goes first, as a member's name can look like a signature."""
    head = file.head()
    return not tar.is_header(head) and compression_of(head) is not None


def all_samples(file: FileHandle, *, decode: bool) -> Iterator[FoundSample]:
    if not is_compressed(file):
        return samples_between(file, 0, file.stamp.size, decode=decode)
    members = tar.members(contents(file), 0, limit=MAX_INFLATED_BYTES, to_end=True)
    return _SampleGatherer(file, decode, compressed=True).samples(members, 0)


def check_order(file: FileHandle) -> None:
    """Raises now if members of a plain shard lie apart, before a function misses their fields.

    It goes on only while the samples look like halves: if they have one field, or differ in theirs.
    """
    found = samples_between(file, 0, file.stamp.size, decode=False, contents=False)
    first = itertools.islice(found, _FIRST_SAMPLES)
    kinds = {frozenset(sample) - _OWN_FIELDS for *_, sample in first if isinstance(sample, dict)}
    if len(kinds) > 1 or any(len(fields) == 1 for fields in kinds):
        for _ in itertools.islice(found, _KEYS_CHECKED_AT_ONCE):
            pass


def samples_between(
    file: FileHandle, start: int, stop: int, *, decode: bool, contents: bool = True
) -> Iterator[FoundSample]:
    """The samples between two offsets of a plain shard. Without `contents`, members are empty."""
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
    return _SampleGatherer(file, decode, compressed=False).samples(members, start)


class _SampleGatherer:
    def __init__(self, file: FileHandle, decode: bool, *, compressed: bool) -> None:
        self._file = file
        self._decode = decode
        self._compressed = compressed
        self._seen: dict[str, tuple[str, ...]] | None = {}
        """The fields of each key so far, while looking for samples whose members lie apart."""

    def samples(self, members: Iterator[tar.Member], start: int) -> Iterator[FoundSample]:
        """A fault ends them. It takes the place of the sample before, which may not be whole."""
        limit = MAX_INFLATED_BYTES if self._compressed else MAX_SAMPLE_BYTES
        key, flaw, passed, weight = None, None, None, 0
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
                        yield start, weight, self._finished(sample, start, flaw)
                    key, flaw, start, weight = stem, None, offset, 0
                    sample = {"__key__": key, "__url__": self._file.path}
                if data is None or field in sample:
                    flaw = (_LINKED if data is None else _REPEATED).format(name)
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
                yield start, weight, self._finished(sample, start, flaw)
            elif passed:
                problem = f"expected members named as KEY.FIELD, but all are like {passed!r}."
                yield start, 0, self._error(0, None, problem)

    def _finished(self, sample: Sample, offset: int, flaw: str | None) -> Sample | DataError:
        key = sample["__key__"]
        if flaw:
            return self._error(offset, key, flaw)
        if self._seen is not None:
            self._watch_order(self._seen, sample, offset)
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

    def _watch_order(self, seen: dict[str, tuple[str, ...]], sample: Sample, offset: int) -> None:
        """The format lets a key come back as another sample, but that has fields of the first."""
        key, fields = sample["__key__"], tuple(sample)
        before = seen.setdefault(key, fields)
        if before is not fields and sample.keys() & before == _OWN_FIELDS:
            raise self._error(
                offset,
                key,
                f"expected its members to be adjacent, but {before[-1]!r} and {fields[-1]!r} lie "
                "apart. Make the archive again with tar --sort=name.",
            )
        if len(seen) > _KEYS_WATCHED:
            self._seen = None

    def _error(self, offset: int, key: str | None, problem: str) -> DataError:
        sample = "" if key is None else f" sample {key!r},"
        place = f"byte offset {offset}{' once decompressed' * self._compressed}"
        return DataError(f"{self._file.path},{sample} {place}: {problem}")
