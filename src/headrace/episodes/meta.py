"""An episode's `meta` after `replace`, or after a slice that has changed its rate."""

from __future__ import annotations

from numbers import Real
from typing import Any

from headrace.episodes.columns import LazyMeta
from headrace.support.tags import tagged


@tagged("episodes.edited_meta.EditedMeta")
class EditedMeta(LazyMeta):
    """It is lazy, so that cutting an episode reads nothing."""

    __slots__ = ("_base", "_changes", "_stride")

    def __init__(
        self, base: dict[str, Any] | LazyMeta, changes: dict[str, Any], stride: int = 1
    ) -> None:
        if type(base) is EditedMeta:  # A chain of edits stays one object.
            changes = _slowed(base._changes, stride) | changes
            stride, base = base._stride * stride, base._base
        self._base: dict[str, Any] | LazyMeta = base
        self._changes: dict[str, Any] = changes
        self._stride: int = stride

    def load(self) -> dict[str, Any]:
        base = self._base.load() if isinstance(self._base, LazyMeta) else self._base
        merged = _slowed(base, self._stride) | self._changes
        return {k: v for k, v in merged.items() if v is not None or k not in self._changes}


def _slowed(meta: dict[str, Any], stride: int) -> dict[str, Any]:
    fps = meta.get("fps")
    if stride == 1 or not isinstance(fps, Real):
        return meta
    return meta | {"fps": fps / stride if fps % stride else fps // stride}
