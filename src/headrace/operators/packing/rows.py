"""The arrays of `pack`: elements checked and taken apart, and rows put together from them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Column, Columns, Failure
from headrace.data.exact_arrays import exact_array, has_mask, may_be_rounded
from headrace.operators.packing.padding import filled_like
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

Array = np.ndarray[Any, Any]

Piece = tuple[int, int, int, Any, tuple[Array, ...]]
"""A sequence: its length, the count of inputs before it, its key, its structure and its leaves."""

ADDED = "segment_ids", "positions"


def pieces_of(
    block: Block, first: int, longest: int | None
) -> tuple[list[Piece], list[tuple[int, Failure]]]:
    """The block's elements, and by their counts those that cannot be packed."""
    rows, keys = block.rows(), block.keys.tolist()
    try:
        return _alike_pieces(rows, keys, first, longest), []
    except DataError:
        pass
    pieces, failures = [], []
    for count, (row, key) in enumerate(zip(rows, keys, strict=True), first):
        try:
            pieces += _alike_pieces([row], [key], count, longest)
        except DataError as error:
            failures.append((count, Failure.at("pack", key, error)))
    return pieces, failures


def _alike_pieces(rows: list[Any], keys: list[int], first: int, longest: int | None) -> list[Piece]:
    if not isinstance(rows[0], dict):  # a tokeniser's output often is another mapping
        rows = [dict(row) if isinstance(row, Mapping) else row for row in rows]
    transposed = trees.transpose(rows) if isinstance(rows[0], dict) else None
    if transposed is None or transposed[0] is None or not transposed[1]:
        raise DataError(
            f"pack expected a dict of sequences, but got {type_name(rows[0])}"
            f"{' with none' if isinstance(rows[0], dict) else ''}. Name them first, as in "
            ".map(lambda tokens: {'tokens': tokens})."
        )
    for name in ADDED:
        if name in rows[0]:
            raise DataError(
                f"pack would add the field {name!r}, but the element already has one of that name. "
                "Rename or drop it in a map first."
            )
    structure, paths = (tuple(rows[0]), transposed[0][1]), list(trees.paths(transposed[0]))
    columns = [_arrays(column, path) for column, path in zip(transposed[1], paths, strict=True)]
    lengths = list(map(len, columns[0]))
    for column, path in zip(columns[1:], paths[1:], strict=True):
        if list(map(len, column)) != lengths:
            raise DataError(
                f"pack expected equally long sequences in an element, but {paths[0]!r} has "
                f"{lengths[0]} items and {path!r} has {len(column[0])}. Join or cut them in a map."
            )
    if longest is not None and max(lengths) > longest:
        raise DataError(
            f"pack expected sequences of at most {longest:,} items, but got one of "
            f"{max(lengths):,}. Pass split=True to cut it across rows, or shorten it in a map."
        )
    counts, leaves = range(first, first + len(rows)), zip(*columns, strict=True)
    return list(zip(lengths, counts, keys, [structure] * len(rows), leaves, strict=True))


def _arrays(column: list[Any], path: str) -> list[Array]:
    are_plain = set(map(type, column)) == {np.ndarray}
    if not are_plain and any(map(has_mask, column)):
        raise DataError(
            f"pack would lose the mask of the masked array in field {path!r}. Make two fields of "
            "its .filled() and its .mask in a map first."
        )
    try:
        arrays = column if are_plain else list(map(exact_array, column))
        if all(
            ndim and dtype.kind in "biufc" for ndim, dtype in {(a.ndim, a.dtype) for a in arrays}
        ):
            return arrays
    except (ValueError, TypeError):
        pass
    got = f" of {column[0].dtype}" if isinstance(column[0], np.ndarray) else ""
    raise DataError(
        f"pack expected an array or a list of numbers in field {path!r}, but got "
        f"{type_name(column[0])}{got}. Drop that field in a map first, or give it a value for each "
        "item."
    )


def packed(rows: list[list[Piece]], length: int, pad: Any) -> Iterator[Block]:
    """A row's dtypes and its order of fields follow from its own members, whatever the block."""
    try:
        block = _filled(rows, length, pad)
    except (TypeError, ValueError, DataError):
        for row in rows:
            try:
                yield _filled([_made_alike(row)], length, pad)
            except DataError as error:
                yield Failure.at("pack", row[0][2], error)
    else:
        yield block


def _filled(rows: list[list[Piece]], length: int, pad: Any) -> Block:
    """Raises TypeError or ValueError unless all pieces are alike."""
    *_, structure, leaves = rows[0][0]
    padding = _padding(structure, leaves, length, pad)
    ramp, flat = np.arange(length, dtype=np.int32), np.zeros(length, np.int32)
    parts: list[Any] = []
    ids: list[int] = []
    sizes: list[int] = []
    positions: list[Array] = []
    for row in rows:
        own, _, _, structures, arrays = zip(*row, strict=True)
        if structures.count(structure) < len(row):
            raise TypeError
        parts += arrays
        ids += range(1, len(row) + 1)
        sizes += own
        positions += [ramp[:size] for size in own]
        if gap := length - sum(own):
            parts.append([each[:gap] for each in padding])
            ids.append(0)
            sizes.append(gap)
            positions.append(flat[:gap])
    joined = [np.concatenate(column, casting="no") for column in zip(*parts, strict=True)]
    joined += [np.array(ids, np.int32).repeat(sizes), np.concatenate(positions)]
    columns: list[Column] = [each.reshape(len(rows), length, *each.shape[1:]) for each in joined]
    keys = np.array([row[0][2] for row in rows], np.uint64)
    return Columns(((*structure[0], *ADDED), (*structure[1], None, None)), columns, keys)


def _padding(structure: Any, leaves: tuple[Array, ...], length: int, pad: Any) -> list[Array]:
    """A whole row of it for each field. None stands for zeros."""
    zeros = [np.zeros((length, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    if pad is None:
        return zeros
    paths = list(trees.paths(structure))
    fills = pad if isinstance(pad, Mapping) else dict.fromkeys(paths, pad)
    if unknown := [path for path in fills if path not in paths]:
        raise DataError(
            f"pack expected pad to name fields of the elements, which are {paths}, but it names "
            f"{unknown[0]!r}. Correct it, or leave it out."
        )
    return [
        filled_like(each, path, fills[path]) if path in fills else each
        for each, path in zip(zeros, paths, strict=True)
    ]


def _made_alike(row: list[Piece]) -> list[Piece]:
    structure = row[0][3]
    paths = list(trees.paths(structure))
    fields = [dict(zip(trees.paths(piece[3]), piece[4], strict=True)) for piece in row]
    for each in fields:
        if _shapes(each) != _shapes(fields[0]):
            raise DataError(
                "pack expected elements with the same fields and the same shape of an item, but "
                f"got {_shapes(fields[0])} and {_shapes(each)}. Make them alike in a map first."
            )
    dtypes = {path: np.result_type(*{each[path].dtype for each in fields}) for path in paths}
    for path, dtype in dtypes.items():
        integers = (each[path] for each in fields if each[path].dtype.kind in "iu")
        if dtype.kind in "fc" and any(may_be_rounded(each.astype(dtype)) for each in integers):
            raise DataError(
                f"pack would round the large integers in field {path!r}, since its elements differ "
                "in dtype. Give them one in a map first, such as np.uint64."
            )
    return [
        (*piece[:3], structure, tuple(each[path].astype(dtypes[path]) for path in paths))
        for piece, each in zip(row, fields, strict=True)
    ]


def _shapes(fields: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {path: array.shape[1:] for path, array in fields.items()}
