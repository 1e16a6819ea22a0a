"""The lasting names by which a cache on disk knows our own classes and functions.

A cache is found by a fingerprint of its pipeline. If that held our modules' and attributes' present
names, each tidying of our code would discard users' caches. So it holds tags, which never change.
A tag reads like the place where its class first lived, but it is only a label: leave it as it is
when the class moves or is renamed.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

SOURCE = "name inputs"
"""The fields of every node with no input."""

NODE = (
    f"{SOURCE} random_stages=output.random_stages repeats=output.repeats "
    "unpinned=output.epoch_dependent sharded=output.sharded padded=output.padded "
    "hides_filler=output.hides_filler depth=output.depth"
)
"""The fields of every other node."""

STAGE = f"{NODE} indexed=output.indexed endless=output.endless"
IN_MEMORY = "in_memory=output.in_memory"


class Tag(NamedTuple):
    name: str
    fields: dict[str, str] | None
    """The attribute that holds each field. With None, an instance counts with all that it has."""

    reader: str


def tagged(name: str, fields: str | None = None, *, reader: str = "") -> Callable[[T], T]:
    """Gives a class or a function its tag. A function needs one only if its own name changes.

    `fields` lists the attributes that an instance's output depends on, with spaces between them.
    Their names and order are part of the fingerprint, so they never change either:

    - When `_fn` is renamed to `_call`, write `_fn=_call`. A property or a dotted path may stand in.
    - A field that is left at its class's default does not count. So a new option keeps the caches
      that are there if it is listed last, and is set on the instance only when it is used.

    `reader` names the reader whose revision counts too. It is for a part of an episode, which a
    pipeline can hold without that reader's node.
    """
    pairs = [field.partition("=") for field in (fields or "").split()]
    tag = Tag(name, {field: now or field for field, _, now in pairs} or None, reader)

    def attach(definition: Any) -> Any:
        definition._tag = tag
        return definition

    return attach


def tag_of(definition: object) -> Tag | None:
    """A subclass does not inherit a tag, as it may give other elements."""
    tag = getattr(definition, "__dict__", {}).get("_tag")
    return tag if isinstance(tag, Tag) else None


def fields_of(instance: object) -> dict[str, Any] | None:
    """The values of the fields that its class's tag lists, or None if there is no such list."""
    kind = type(instance)
    tag = tag_of(kind)
    if tag is None or tag.fields is None:
        return None
    values = {}
    for field, attribute in tag.fields.items():
        value = attrgetter(attribute)(instance)  # A field that has gone must raise, not drop out.
        is_own = "." in attribute or attribute in getattr(instance, "__dict__", ())
        if is_own or hasattr(type(getattr(kind, attribute)), "__get__"):
            values[field] = value
    return values
