"""Refuses to cut data in a way that would let held-out elements be trained on in a later epoch.

A choice by position that includes the first element, such as `take(n)`, is a fair way to get a new
subset of a shuffle in each epoch. Any two such choices overlap, so nobody means them as disjoint
parts. Of disjoint parts, all but one leave out the first element, and those are refused.
"""

from collections.abc import Iterator
from typing import TypeVar

from headrace.graph.node import Node, watch
from headrace.graph.prepass import has_prepass
from headrace.graph.traits import Role
from headrace.operators.checks.same_lengths import SameLengths, SameOrder
from headrace.operators.selecting import Selection
from headrace.support.errors import PipelineError

S = TypeVar("S", bound=Selection)


def kept_apart(selection: S, call: str) -> S:
    """`selection`, if no element can move between it and the rest. `call` names it in errors."""
    if not any(map(_moves_elements, selection.walk())):
        return selection
    start, is_run = selection.first_position()
    if start == 0 and _is_from_elsewhere(selection):
        start, is_run = 1, False
    shuffles = list(_shuffles_across(selection.parent, start if is_run or not start else None))
    if start and any(shuffles):
        raise PipelineError(
            f"{call} expected an order that is the same in every epoch, but a shuffle or a draw "
            "before it gives a new one in each. Elements would change sides, and held-out ones "
            "would be trained on. "
            "For disjoint parts, write train, held_out = data.split([0.8, 0.2]), and "
            "shuffle each. Or pin the order, and take every part from the pinned data: "
            "fixed = data.shuffle().epoch(0), then fixed.take(n) and fixed.skip(n)."
        )
    if shuffles and selection.output.indexed:
        selection.same_lengths = SameLengths(selection.parent, call)
        watch(selection, SameOrder(selection.parent, call))
    return selection


def _moves_elements(node: Node) -> bool:
    return node.traits.role is Role.SHUFFLE or node.traits.redraws


def taken_apart(first: S) -> S:
    """As `kept_apart`, for `take`, which has the first element unless its input was reordered."""
    return kept_apart(first, "take") if _is_from_elsewhere(first) else first


def _is_from_elsewhere(selection: Selection) -> bool:
    """Whether it takes a part of a reversed or reordered input, as `s[::-1].take(n)` does."""
    node: Node = selection.parent
    while isinstance(node, Selection) or (node.traits.one_to_one and not node.traits.only_chooses):
        if isinstance(node, Selection) and not node.keeps_order:
            return has_prepass(selection) or selection.length() < selection.parent.length()
        node = node.inputs[0]
    return False


def _shuffles_across(node: Node, cut: int | None) -> Iterator[bool]:
    """For each shuffle that moves elements across the position `cut`, whether it does so anew in
    each epoch. `cut` is None where it is not known."""
    role = node.traits.role
    # Data that repeats has each element on both sides anyway. Skipping it is a resume by hand.
    if cut == 0 or node.output.endless or role is Role.REPEAT:
        return
    if _moves_elements(node):
        yield node.traits.pinned_epoch is None
    elif role is Role.CONCAT and cut and node.output.indexed and not has_prepass(node):
        for part in node.inputs:
            if cut < part.length():
                yield from _shuffles_across(part, cut)
                return
            cut -= part.length()
    else:
        cut = cut if node.traits.one_to_one else None
        for each in node.inputs:
            yield from (
                anew and bool(node.output.epoch_dependent) for anew in _shuffles_across(each, cut)
            )
