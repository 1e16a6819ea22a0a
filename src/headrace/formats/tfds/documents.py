"""TFDS's JSON files. Most are protobuf messages, which have more than one spelling."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from headrace.storage import FileRef
from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 64 << 20


class Malformed(Exception):
    """What is wrong with a document, in words that follow its name."""


@contextlib.contextmanager
def blaming(path: FileRef) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise DataError(f"{path}: {error}") from None


def load(path: FileRef) -> dict[str, Any]:
    try:
        with path.open() as file:
            data = file.read(0, min(file.stamp.size, MAX_DOCUMENT_BYTES + 1))
    except OSError as error:
        raise Malformed(f"it cannot be read: {error.strerror or error}.") from None
    if len(data) > MAX_DOCUMENT_BYTES:
        raise Malformed(f"it is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
    try:
        return parse(data)
    except Malformed as error:
        found = likely_format(data[:HEAD_BYTES]) or "JSON"
        looks = "" if found.startswith("JSON") else f" It looks like {found}."
        raise Malformed(f"{error}{looks} Download it again.") from None


def parse(text: str | bytes) -> dict[str, Any]:
    try:
        return expect(json.loads(text), dict, "the document")
    except (ValueError, RecursionError) as error:
        raise Malformed(f"expected JSON, but it does not parse ({error}).") from None


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise Malformed(f"expected {what} to be a {kind.__name__}, but got {type_name(value)}.")
    return value


def lookup(message: dict[str, Any], name: str) -> Any:
    """The member with this camelCase name or its snake_case form, or None."""
    return message.get(name, message.get(re.sub("[A-Z]", lambda m: f"_{m[0].lower()}", name)))


def member(message: dict[str, Any], name: str, default: T) -> T:
    """One of the same type as `default`, which protobuf leaves out."""
    value = lookup(message, name)
    return default if value is None else expect(value, type(default), repr(name))


def integer(value: Any, what: str, least: int) -> int:
    """Protobuf writes 64-bit integers as strings."""
    if type(value) in (int, str) and re.fullmatch(r"-?[0-9]{1,15}", str(value)):
        number = int(value)
        if number >= least:
            return number
    raise Malformed(
        f"expected {what} to be a whole number of {least} or more, but got {value!r:.40}."
    )
