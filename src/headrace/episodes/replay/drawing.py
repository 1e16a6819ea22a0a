"""Samples from a ring at given offsets."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from headrace.data.keys import Array, hash_ints
from headrace.episodes import _replay
from headrace.episodes.episode import whole_numbers
from headrace.episodes.replay.ring import Ring
from headrace.support.arguments import type_name
from headrace.support.system.ranks import own_rank
from headrace.support.wording import counted

Sample = tuple[dict[str, Array], dict[str, Array]]

LABELS = "id", "probability"
"""What a ring with priorities adds to the values."""


class Sampler:
    """The ring counts its draws, so no two calls draw alike, in whichever process they are made."""

    _request: _replay.Request | None = None

    def __init__(self, ring: Ring, offsets: Mapping[str, Any], caller: str) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise TypeError(
                f'{caller} expected offsets by path, such as {{"obs": [0, 1], "action": 0}}, but '
                f"got {'none' if isinstance(offsets, Mapping) else type_name(offsets)}."
            )
        self.ring = ring
        self.offsets = {
            path: whole_numbers(each, f"the offsets of {path!r}").copy()
            for path, each in offsets.items()
        }
        for label in LABELS if ring.options.priority is not None else ():
            if label in offsets:
                raise ValueError(
                    f"With priority, each sample gets its own {label!r}, but {caller} got offsets "
                    "for that path. Leave them out; if it is a column of yours, rename that."
                )
        self._seed = hash_ints(ring.options.seed, own_rank())
        self.request()  # so that a wrong path shows at once, if the columns are known

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_request"}

    def request(self) -> _replay.Request | None:
        """It is None while the ring has no columns."""
        if self._request is None and (columns := self.ring.columns()) is not None:
            schema, most = columns.schema, _replay.MOST_STEPS
            schema.expand(self.offsets)
            # A column's own offsets count for more than those of its group, as in `hr.steps`.
            chosen = {
                path: self.offsets[group].clip(-most, most)
                for group in sorted(self.offsets, key=len)
                for path in schema.expand(group)
            }
            self._request = self.ring.native.request(
                [
                    (schema.numbers[path], chosen[path].shape, chosen[path].ravel().tolist())
                    for path in schema.expand(self.offsets)
                ]
            )
        return self._request

    def draw(self, count: int, salt: int = 0) -> Sample | None:
        """It is None if no step can be drawn at present."""
        if (request := self._request or self.request()) is None:
            return None
        return self.ring.native.sample(request, count, self._seed ^ salt)

    def why_none(self) -> str:
        if not (held := len(self.ring)):
            return "the Replay is empty"
        used = np.concatenate([[0], *(each.ravel() for each in self.offsets.values())])
        zero = "" if self.ring.options.priority is None else ", or its priority is 0"
        return (
            f"of the Replay's {counted(held, 'step')}, each reaches with the offsets {used.min()} "
            f"to {used.max()} a step that has not been added yet or is overwritten{zero}"
        )


def key_of(offsets: Mapping[str, Any]) -> Hashable:
    """Equal for equal offsets. It is made for each batch, so the usual kinds are quick."""
    return tuple(
        [
            (path, each if type(each) in (int, range) else _contents(each))
            for path, each in offsets.items()
        ]
    )


def _contents(offsets: Any) -> Hashable:
    if type(offsets) in (list, tuple) and set(map(type, offsets)) == {int}:
        return tuple(offsets)
    array = np.asarray(offsets)
    return array.dtype.str, array.shape, array.tobytes()
