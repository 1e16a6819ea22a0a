"""`gather_for_metrics` for a `Loader`: each example once, in the data's order."""

from typing import Any

import torch
from accelerate import utils

from headrace.integrations.trainers.filler import Filler, RowCounts


def gather(accelerator: Any, data: Any, own: RowCounts, filler: Filler, *, as_objects: bool) -> Any:
    """Ranks may have unequal numbers of rows."""
    rows = [RowCounts(*each) for each in _from_each_rank(accelerator, own)]

    def of_tensor(tensor: Any) -> Any:
        tensor = tensor if tensor.ndim else tensor[None]
        lengths = [length for (length,) in _from_each_rank(accelerator, [len(tensor)])]
        padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        indices = [rank * len(padded) + row for rank, row in _order(lengths, rows, filler)]
        return accelerator.gather(padded)[indices]

    if not as_objects and _has_only_tensors(data):
        return utils.recursively_apply(of_tensor, data)
    lists = utils.gather_object([list(data)])
    return [lists[rank][row] for rank, row in _order(list(map(len, lists)), rows, filler)]


def _from_each_rank(accelerator: Any, numbers: Any) -> list[list[int]]:
    gathered: list[list[int]] = accelerator.gather(
        torch.tensor([numbers], device=accelerator.device)
    ).tolist()
    return gathered


def _has_only_tensors(data: Any) -> bool:
    try:
        utils.recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _order(lengths: list[int], rows: list[RowCounts], filler: Filler) -> list[tuple[int, int]]:
    """The rank and the row of each value to keep."""
    pairs = list(zip(lengths, rows, strict=True))
    # A batch's loss is often repeated as many times as a full batch has rows.
    is_by_example = all(length in (each.total, filler.batch_size) for length, each in pairs)
    kept = [
        (rank, row)
        for rank, (length, each) in enumerate(pairs)
        for row in range(min(length, each.real) if is_by_example else length * bool(each.real))
    ]
    return sorted(kept, key=lambda at: at[1]) if is_by_example and filler.rows_alternate else kept
