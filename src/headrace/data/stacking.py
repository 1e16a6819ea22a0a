"""Stacks elements leaf by leaf, as `batch`, `window` and batched functions need them."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from headrace.data import tensors, trees
from headrace.data.blocks import Block, Column, Columns
from headrace.data.exact_arrays import has_mask, mask_of, may_be_rounded, unrounded
from headrace.data.keys import Array
from headrace.data.trees import describe_path
from headrace.support import _native
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

_PYTHON_NUMBERS = (bool, int, float, complex)
_NUMBERS = (*_PYTHON_NUMBERS, np.number, np.bool_, np.datetime64)
_TEXT = (str, bytes)

_AS_IN_JSON = frozenset({NoneType, bool, int, float, *_TEXT, list, dict})
"""What an optional field may hold. An array that is absent is more likely a mistake."""


def stack_alike(items: list[Any]) -> Array | None:
    """The items stacked, if any run of them would stack to the same dtype and shape."""
    stacked = _native.stack_arrays(items)
    if stacked is not None:
        return stacked
    kinds = set(map(type, items))
    if len(kinds) > 1:
        return None
    kind = kinds.pop()
    if kind in _TEXT:
        return _objects(items)
    if kind in _PYTHON_NUMBERS or (issubclass(kind, np.generic) and np.dtype(kind).kind in "biufc"):
        try:
            return np.array(items, kind)
        except OverflowError:
            return None
    return None


def by_leaf(
    block: Block, opener: trees.Opener = trees.open_fields
) -> tuple[trees.Structure, Sequence[Column]] | None:
    """The structure of its elements and a column for each leaf, unless their structures differ."""
    if isinstance(block, Columns):
        return block.structure, block.columns
    try:
        return trees.transpose(block.rows(), opener)
    except DataError:
        return None


def stack_block(block: Block) -> Columns | None:
    """The block with an array at each leaf, if its elements are alike enough for that."""
    if (found := by_leaf(block)) is None:
        return None
    structure, columns = found
    borrowed = isinstance(block, Columns) and block.borrowed
    arrays: list[Column] = []
    for column in columns:
        # The elements of such an array are text or objects, and are stacked as those are.
        loose = isinstance(column, list) or (column.ndim == 1 and column.dtype.kind in "OSUT")
        array = stack_alike(list(column)) if loose else column
        if array is None:
            return None
        arrays.append(array)
    return Columns(structure, arrays, block.keys, borrowed=borrowed)


def collate(rows: list[Any], pad: Any = None, *, optional: bool = False) -> Any:
    """One element like each of `rows`, with their leaves stacked.

    With `optional`, a field of plain Python values may be None or absent in some, as in JSON.
    """
    transposed = trees.transpose(rows)
    if transposed is None:
        return _collate_by_name(rows, "", pad, optional)
    structure, columns = transposed
    leaves = [stack_alike(column) for column in columns]
    if any(leaf is None for leaf in leaves):
        for i, path in enumerate(trees.paths(structure)):
            if leaves[i] is None:
                if optional and _has_nulls_beside_others(columns[i]):
                    return _collate_by_name(rows, "", pad, optional)
                leaves[i] = _stack_leaf(columns[i], path, pad)
    return trees.unflatten(structure, leaves)


def _has_nulls_beside_others(items: list[Any]) -> bool:
    """Text makes an object array in any case, and so needs no second look."""
    kinds = set(map(type, items))
    return NoneType in kinds and not kinds <= {NoneType, *_TEXT}


def _collate_by_name(items: list[Any], path: str, pad: Any, optional: bool) -> Any:
    """Collates rows whose containers differ in the order of keys, or in optional fields."""
    first = items[0]
    if optional and path and first is None:
        first = next((item for item in items if item is not None), None)
    opened = trees.open_fields(first)
    if opened is None:
        alike = stack_alike(items)
        return _stack_leaf(items, path, pad) if alike is None else alike
    kind = opened[0]
    may_differ = optional and isinstance(first, Mapping)
    by_name = []
    for item in items:
        fields = {} if item is None and may_differ and path else _fields_of(item)
        if fields is None:
            raise _unlike(path, first, item)
        by_name.append(fields)
    names = tuple(dict.fromkeys(itertools.chain(_fields_of(first) or (), *by_name)))
    _add_masked_fields(by_name, names)
    # Elements that have no field in common are of two kinds, and none is optional.
    may_differ &= bool(path) or any(all(name in each for each in by_name) for name in names)
    stacked = []
    for name in names:
        values = [fields.get(name) for fields in by_name]
        inner = f"{path}/{name}" if path else str(name)
        has_it = [name in fields for fields in by_name]
        kinds = set(map(type, values))
        is_optional = may_differ and NoneType in kinds and kinds <= _AS_IN_JSON
        if not (is_optional or all(has_it)):
            raise _unlike(path, items[0], items[has_it.index(not has_it[0])])
        if is_optional and dict not in kinds:
            stacked.append(_objects(values))
        else:
            stacked.append(_collate_by_name(values, inner, pad, optional))
    if isinstance(kind, trees.Container):
        kind = trees.Container(kind.cls, names, kind.default_factory)
    elif kind is not None:
        kind = names
    return trees.unflatten((kind, (None,) * len(names)), stacked)


def _add_masked_fields(by_name: list[dict[Any, Any]], names: tuple[Any, ...]) -> None:
    """In the `info` of a vector environment, the mask `_name` tells which entries of `name` count.

    A step in which none does has neither. It gets what Gymnasium gives the entries that do not.
    """
    for name in names:
        if (mask := f"_{name}") not in names:
            continue
        like = next((each for each in by_name if name in each and _is_mask(each.get(mask))), None)
        for fields in by_name:
            if like and name not in fields and mask not in fields:
                fields.update({name: _blank(like[name]), mask: _blank(like[mask])})


def _is_mask(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool


def _blank(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _blank(each) for name, each in value.items()}
    if tensors.is_tensor(value):
        return value.new_zeros(value.shape)
    return np.full_like(value, None) if np.asarray(value).dtype.hasobject else np.zeros_like(value)


def _fields_of(item: Any) -> dict[Any, Any] | None:
    if (opened := trees.open_fields(item)) is None:
        return None
    return dict(zip(trees.child_names(opened[0], len(opened[1])), opened[1], strict=True))


def _stack_leaf(items: list[Any], path: str, pad: Any) -> Any:
    if all(map(isinstance, items, itertools.repeat(_NUMBERS))):
        return _numbers(items)
    if all(map(tensors.is_tensor, items)):
        return _stack_tensors(items, path, pad)
    for item in items:
        if type(item) not in (list, np.ndarray) and trees.open_fields(item) is not None:
            raise _unlike(path, items[0], item)
    arrays = [_as_array(item, path) for item in items]
    # An empty list could be of numbers or of anything else, so it goes along with the others.
    telling = [i for i, item in enumerate(items) if not (type(item) is list and not item)] or [0]
    if all(arrays[i] is None for i in telling):
        return _objects(items)
    found = [array for array in arrays if array is not None]
    if len(found) < len(items):
        numeric = next(items[i] for i in telling if arrays[i] is not None)
        other = next(items[i] for i in telling if arrays[i] is None)
        raise _unlike(path, numeric, other)
    masked = "numpy.ma" in sys.modules and any(map(has_mask, items))
    if masked:  # `np.ma.masked` is a float, whatever it stands for
        telling = [i for i in telling if items[i] is not np.ma.masked] or telling
    dtypes = {found[i].dtype for i in telling}
    if len({dtype.kind if dtype.kind not in "biufc" else "f" for dtype in dtypes}) > 1:
        raise DataError(
            f"Expected one kind of value in {describe_path(path)}, but got the dtypes "
            f"{' and '.join(sorted(map(str, dtypes)))}. Convert them in a map first."
        )
    stacked = _stack_shapes(found, np.result_type(*dtypes), path, pad)
    if _may_have_lost_integers(stacked, dtypes, items):
        objects = [
            np.array(item if isinstance(item, list) else array, object)
            for item, array in zip(items, found, strict=True)
        ]
        stacked = unrounded(stacked, _stack_shapes(objects, np.dtype(object), path, pad))
    return _with_masks(stacked, items, path) if masked else stacked


def _may_have_lost_integers(stacked: Array, dtypes: set[np.dtype[Any]], items: list[Any]) -> bool:
    if stacked.dtype.kind not in "fc":
        return False
    if all(dtype.kind in "biu" for dtype in dtypes):  # int64 beside uint64
        return True
    return (len(dtypes) > 1 or list in map(type, items)) and may_be_rounded(stacked)


def _with_masks(stacked: Array, items: list[Any], path: str) -> Any:
    """What padding adds is not masked."""
    masks = list(map(mask_of, items))
    mask = _stack_shapes(masks, masks[0].dtype, path, False)
    like = (item for item in items if has_mask(item) and item is not np.ma.masked)
    first = next((item for item in like if getattr(item, "dtype", None) == stacked.dtype), None)
    return np.ma.MaskedArray(stacked, mask, fill_value=getattr(first, "fill_value", None))


def _stack_tensors(items: list[Any], path: str, pad: Any) -> Any:
    """NumPy stacks them where it can, since its result is made in shared memory."""
    torch = sys.modules["torch"]
    if not all(map(tensors.is_plain, items)):
        items = [
            item.as_subclass(torch.Tensor) if type(item) is not torch.Tensor else item
            for item in items
        ]
        if not all(map(tensors.is_plain, items)):
            return torch.stack(items)
    dtypes = {item.dtype for item in items}
    dtype = functools.reduce(torch.promote_types, dtypes)
    if len(dtypes) == 1:
        stacked = _native.stack_arrays(list(map(tensors.as_array, items)))
        if stacked is not None:
            return tensors.from_array(stacked, tensors.dtype_name(dtype))
    wide = torch.complex64 if dtype.is_complex else torch.float32
    wide = dtype if tensors.numpy_has(dtype) else wide
    arrays = [tensors.as_array(item.to(wide)) for item in items]
    stacked = _stack_shapes(arrays, arrays[0].dtype, path, pad)
    return tensors.from_array(stacked, tensors.dtype_name(wide)).to(dtype)


def _stack_shapes(arrays: list[Array], dtype: np.dtype[Any], path: str, pad: Any) -> Array:
    shape = arrays[0].shape
    other = next((array.shape for array in arrays if array.shape != shape), None)
    if other is None:
        return np.stack(arrays, dtype=dtype, casting="unsafe")
    fill = pad.get(path) if isinstance(pad, Mapping) else pad
    odd_rank = next((array.shape for array in arrays if array.ndim != len(shape)), None)
    if fill is None or odd_rank is not None:
        fix = (
            "Reshape them in a map first."
            if odd_rank is not None
            else "Pad them with batch(n, pad=0), or make them equal in a map first."
        )
        if odd_rank is None and dtype == np.uint8 and len(shape) >= 3:
            fix += " For images, use hr.resize, or hr.decode_image with size= and channels=3."
        raise DataError(
            f"Expected equal shapes in {describe_path(path)}, but got {shape} and "
            f"{other if odd_rank is None else odd_rank}. {fix}"
        )
    largest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    padded = np.full((len(arrays), *largest), _fill_value(fill, arrays, dtype, path), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return padded


def _fill_value(fill: Any, arrays: list[Array], dtype: np.dtype[Any], path: str) -> Any:
    if dtype.kind in "OSUT":
        sample = next((array.flat[0] for array in arrays if array.size), None)
        return sample[:0] if isinstance(sample, _TEXT) and not isinstance(fill, _TEXT) else fill
    try:
        with np.errstate(all="ignore"):
            if dtype.kind not in "biu" or np.array(fill).astype(dtype) == fill:
                return np.array(fill, dtype)
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(
        f"Expected a pad value that fits {dtype} in {describe_path(path)}, but got {fill}. "
        f"Give each field its own: pad={{{path!r}: 0, ...}}."
    )


def _as_array(item: Any, path: str) -> Array | None:
    """None for text and other objects, which are not taken apart."""
    if isinstance(item, _TEXT):
        return None
    if not isinstance(item, list):
        known = isinstance(item, _NUMBERS) or hasattr(type(item), "__array__")
        return np.asarray(item) if known else None
    first: Any = item
    for _ in range(_native.MAX_NESTING):
        if not (isinstance(first, list | tuple) and first):
            break
        first = first[0]
    if not (isinstance(first, (*_NUMBERS, np.ndarray)) or (isinstance(first, list) and not first)):
        return None
    try:
        array = np.asarray(item)
    except ValueError:
        raise DataError(
            f"Expected lists of equal lengths within {describe_path(path)}, but one element holds "
            "lists of different lengths. Pad them in a map first, or pass collate= to batch."
        ) from None
    if array.dtype.hasobject and all(type(each) in _PYTHON_NUMBERS for each in array.flat):
        with contextlib.suppress(OverflowError, TypeError):
            return array.astype(float)  # integers of over 64 bits, which `unrounded` puts back
    return array if array.dtype.kind in "biufcmM" else None


def _numbers(items: list[Any]) -> Array:
    array = np.array(items)
    if array.dtype.kind in "fc" and (
        may_be_rounded(array) or all(isinstance(item, int | np.integer) for item in items)
    ):
        return unrounded(array, _objects(items))
    return array


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _unlike(path: str, first: Any, other: Any) -> DataError:
    nulls = " parquet and csv take fill= for nulls." if first is None or other is None else ""
    where = f" in {describe_path(path)}" if path else ""
    return DataError(
        f"Expected all elements to be alike{where}, but got {_sketch(first)} "
        f"and {_sketch(other)}. Make them alike in a map first, or pass collate= to batch.{nulls}"
    )


def _sketch(value: Any) -> str:
    opened = trees.open_fields(value)
    if opened is None:
        return type_name(value)
    if opened[0] is None:
        return f"a tuple of {len(value)}"
    fields = ", ".join(map(str, trees.child_names(opened[0], 0)))
    return f"{type_name(value)} with {fields or 'no fields'}"
