"""Refuses to combine datasets whose default seeds would give them the same draws.

Draws depend on a stage's seed and on the stages before it, and not on what it is combined with.
Two inputs that are built alike therefore draw alike. That keeps images and labels aligned, and
ruins random pairs. Only the user knows which is meant, and says so by writing the seeds out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from headrace.graph.access import ElementWise
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node
from headrace.graph.prepass import origins_of
from headrace.support.errors import PipelineError

N = TypeVar("N", bound=Drawing)


class _DefaultSeed(int):
    """The 0 that a caller did not write."""


DEFAULT_SEED: int = _DefaultSeed(0)


def with_seed(seed: int, make: Callable[[int], N]) -> N:
    """`make(seed)`, which remembers whether that is the default."""
    if seed is not DEFAULT_SEED:
        return make(seed)
    node = make(0)
    node.default_seed = object()
    return node


class _Draw(NamedTuple):
    label: Any
    """The number or the name of the input that it is in."""

    stage: Drawing
    epoch: int | None
    """The one that it is pinned to."""

    def coincides_with(self, other: _Draw) -> bool:
        return (
            self.label != other.label
            and self.stage.default_seed is not other.stage.default_seed
            and (self.epoch == other.epoch or None in (self.epoch, other.epoch))
        )


def refuse_same_draws_side_by_side(inputs: Mapping[Any, Node]) -> None:
    """For `zip`. One stage that is in two inputs is plainly meant to keep them aligned."""
    _refuse_same(
        "hr.zip",
        [
            (stage.draws(), _Draw(label, stage, epoch))
            for label, node in inputs.items()
            for stage, epoch in _stages(node, None, lambda _: True)
            if isinstance(stage, Drawing)
        ],
        "To keep the inputs aligned",
    )


def refuse_same_draws_in_turn(operator: str, inputs: Mapping[Any, Node]) -> None:
    """For `concat` and `mix`, where equal draws do harm only if they meet the same elements."""
    draws: list[tuple[Hashable, _Draw]] = []
    first_with: dict[Node, Any] = {}
    for label, node in inputs.items():
        stages = list(_stages(node, None, _keeps_elements))
        first = first_with.setdefault(node, label)
        for stage, epoch in stages:
            if not isinstance(stage, Drawing):
                continue
            draws_anew = stage.traits.one_to_one and epoch is None
            if first != label and draws_anew and stage.default_seed:
                raise PipelineError(
                    f"{operator} got one dataset as its inputs {first!r} and {label!r}, so "
                    f"{stage.name}, which has the default seed, would draw the same numbers in "
                    "both. For new draws, use repeat(n), or a stage with its own seed in each "
                    "input. For exact copies, write the seed out: seed=0."
                )
            if _keeps_elements(stage):
                draws.append(((stage.draws(), stages[-1][0]), _Draw(label, stage, epoch)))
    _refuse_same(operator, draws, "To give the same elements the same draws")


def _refuse_same(operator: str, draws: list[tuple[Hashable, _Draw]], to_keep: str) -> None:
    alike: dict[Hashable, list[_Draw]] = {}
    for kind, draw in draws:
        alike.setdefault(kind, []).append(draw)
    for group in alike.values():
        defaults = {draw.stage.default_seed: draw for draw in group if draw.stage.default_seed}
        for draw in defaults.values():
            if other := next(filter(draw.coincides_with, group), None):
                first, second = sorted((draw, other), key=group.index)
                raise PipelineError(
                    f"{operator} expected inputs with their own random numbers, but by the default "
                    f"seed, {first.stage.name} in input {first.label!r} and {second.stage.name} "
                    f"in input {second.label!r} would draw the same. For independent draws, give "
                    f"them different seeds, such as seed=1 and seed=2. {to_keep}, write seed=0 "
                    "in both."
                )


def _stages(
    node: Node, epoch: int | None, goes_past: Callable[[Node], bool]
) -> Iterator[tuple[Node, int | None]]:
    """`node` and the stages before it, last first, each with the epoch that it is pinned to."""
    pinned = node.traits.pinned_epoch
    yield node, epoch if pinned is None else pinned
    if pinned is not None and not isinstance(node, Drawing):  # A fixed shuffle pins only itself.
        epoch = pinned
    if goes_past(node):
        for each in origins_of(node):
            yield from _stages(each, epoch, goes_past)


def _keeps_elements(node: Node) -> bool:
    """Whether it gives something for each element of its input, under that element's key."""
    return (isinstance(node, ElementWise) and node.traits.one_to_one) or node.traits.gives_all
