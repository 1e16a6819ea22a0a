"""An episode's `meta`, which is read from its files only when it is first asked for."""

from numbers import Real
from typing import Any

from headrace.support.tags import tagged


class LazyMeta:
    """Episode-level fields that are read when first asked for. Small and picklable."""

    __slots__ = ()

    def load(self) -> dict[str, Any]:
        raise NotImplementedError


Meta = dict[str, Any] | LazyMeta


def loaded(meta: Meta) -> dict[str, Any]:
    """A dict that the caller may change."""
    return meta.load() if isinstance(meta, LazyMeta) else dict(meta)


@tagged("episodes.edited_meta.EditedMeta")
class EditedMeta(LazyMeta):
    """The result of `replace`, or of a slice that changes the rate. Making it reads nothing."""

    __slots__ = ("_base", "_changes", "_stride")

    def __init__(self, base: Meta, changes: dict[str, Any], stride: int = 1) -> None:
        if type(base) is EditedMeta:  # A chain of edits stays one object.
            changes = _slowed(base._changes, stride) | changes
            stride, base = base._stride * stride, base._base
        self._base: Meta = base
        self._changes: dict[str, Any] = changes
        self._stride: int = stride

    def load(self) -> dict[str, Any]:
        merged = _slowed(loaded(self._base), self._stride) | self._changes
        return {k: v for k, v in merged.items() if v is not None or k not in self._changes}


def _slowed(meta: dict[str, Any], stride: int) -> dict[str, Any]:
    fps = meta.get("fps")
    if stride == 1 or not isinstance(fps, Real):
        return meta
    return meta | {"fps": fps / stride if fps % stride else fps // stride}
