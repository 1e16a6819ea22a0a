"""The boundaries and batch sizes of `bucket`, checked or worked out from a budget.

`closed_by` names the option, if any, that leaves no bucket beyond the last boundary.
"""

import itertools
from typing import Any

from headrace.support.arguments import type_name, whole_number


def checked_boundaries(given: Any, closed_by: str | None) -> list[int]:
    boundaries = _numbers(given, "bucket's boundaries", 0)
    if any(a >= b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(f"bucket expected rising boundaries, but got {boundaries}.")
    if closed_by and not boundaries:
        raise ValueError(
            f"bucket has {closed_by}, so it expected a last boundary above the longest element, "
            "but got no boundaries."
        )
    return boundaries


def batch_sizes(
    boundaries: list[int], given: Any, tokens: int | None, closed_by: str | None
) -> list[int]:
    """One for each bucket."""
    if (given is None) == (tokens is None):
        raise TypeError(
            "bucket expected either batch_sizes, or tokens= to work them out from, but got "
            f"{'neither' if given is None else 'both'}."
        )
    if tokens is not None:
        if tokens < boundaries[-1] - 1:
            raise ValueError(
                f"bucket expected tokens to hold one element of its last bucket, of up to "
                f"{boundaries[-1] - 1:,}, but got {tokens:,}. Raise it, or lower that boundary."
            )
        return [tokens // max(1, boundary - 1) for boundary in boundaries]
    sizes, count = _numbers(given, "bucket's batch_sizes", 1), len(boundaries)
    if closed_by:
        # tf.data wants a size for the open bucket even then, so one more is allowed.
        if len(sizes) not in (count, count + 1):
            raise ValueError(
                f"bucket has {closed_by}, so it expected {count} batch sizes, one for each "
                f"boundary, but got {len(sizes)}."
            )
        return sizes[:count]
    if len(sizes) != count + 1:
        raise ValueError(
            f"bucket expected {count + 1} batch sizes, one more than there are "
            f"boundaries, but got {len(sizes)}. The last is for all that is longer."
        )
    return sizes


def _numbers(values: Any, what: str, least: int) -> list[int]:
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise TypeError(f"Expected a list of whole numbers as {what}, but got {type_name(values)}.")
    return [whole_number(value, f"one of {what}", least) for value in values]
