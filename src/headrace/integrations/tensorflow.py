"""A loader as a `tf.data.Dataset`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from headrace.api.loading.loader import Loader
from headrace.data import tensors, trees
from headrace.data.exact_arrays import has_mask
from headrace.data.trees import describe_path
from headrace.graph.node import Node, Recipe
from headrace.graph.traits import Role
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.extras import require

Array: TypeAlias = "np.ndarray[Any, Any]"

SAMPLED_ELEMENTS = 4


def as_tf_dataset(loader: Loader[Any], *, signature: Any = None) -> Any:
    """A `tf.data.Dataset` of the loader's elements. Each pass over it is the loader's next epoch.

    `signature`, a tree of `tf.TensorSpec`, is inferred from the first few elements unless given.

    The loader is then rewound, so a generator starts twice. The first axis has no fixed size. Nor
    has an axis that varies among those elements, or the second axis if the pipeline pads.

    >>> with hr.arrays(np.ones((5, 3), "float32")).batch(2).prefetch(workers=0) as loader:
    ...     dataset = hr.as_tf_dataset(loader)
    ...     dataset.element_spec.shape.as_list(), [len(batch) for batch in dataset]
    ([None, 3], [2, 2, 1])
    """
    if not isinstance(loader, Loader):
        fix = "Call prefetch() on it first." if isinstance(loader, Recipe) else ""
        raise TypeError(
            f"hr.as_tf_dataset expected a Loader, but got {type_name(loader)}. {fix}".strip()
        )
    return tf_dataset(loader, loader.__iter__, with_dicts, signature)


def _pads(node: Node) -> bool:
    return node.traits.role is Role.BATCH and (
        node.traits.regroups or node.arguments()["pad"] is not None
    )


def tf_dataset(
    loader: Loader[Any],
    one_pass: Callable[[], Iterator[Any]],
    prepare: Callable[[Any], Any],
    signature: Any = None,
) -> Any:
    padded = any(map(_pads, loader._recipe.walk()))
    tf = require("tensorflow", extra="tensorflow", purpose="hr.as_tf_dataset")
    if not (given := signature is not None):
        signature = _inferred(tf, list(map(prepare, _first_elements(loader))), padded)
    specs = _by_path(signature, lambda spec, path: _checked_spec(tf, spec, path))
    names, structure = list(specs), trees.flatten(signature)[1]

    def elements() -> Iterator[tuple[Array, ...]]:
        for element in one_pass():
            arrays = _by_path(prepare(element), _as_array)
            if arrays.keys() != specs.keys():
                raise _other_fields(names, list(arrays))
            yield tuple(_fitted(tf, arrays[name], specs[name], name, given) for name in names)

    # Flat, since TensorFlow's own idea of containers differs from ours.
    flat = tf.data.Dataset.from_generator(elements, output_signature=tuple(specs.values()))
    options = tf.data.Options()
    # What tf.data read ahead by itself would count as taken in the loader's state.
    options.experimental_optimization.inject_prefetch = False
    rebuild = tf.autograph.experimental.do_not_convert(
        lambda *leaves: trees.unflatten(_for_tensorflow(structure), list(leaves))
    )
    return flat.map(rebuild).with_options(options)


def with_dicts(value: Any, *, lists_too: bool = False) -> Any:
    """Other mappings, such as a tokenizer's output, as dicts. NumPy would take their keys.

    `lists_too` makes tuples of lists of arrays, as Keras takes those for a model's several inputs.
    """

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return with_dicts(dict(leaf), lists_too=lists_too)
        if lists_too and isinstance(leaf, list) and not all(map(np.isscalar, leaf)):
            return with_dicts(tuple(leaf), lists_too=True)
        return leaf

    leaves, structure = trees.flatten(value)
    if not any(isinstance(leaf, Mapping | list) for leaf in leaves):
        return value
    return trees.unflatten(_for_tensorflow(structure), list(map(opened, leaves)))


def _checked_spec(tf: Any, spec: Any, path: str) -> Any:
    if not isinstance(spec, tf.TensorSpec):
        raise TypeError(
            f"hr.as_tf_dataset expected a tf.TensorSpec as the signature of {describe_path(path)}, "
            f"but got {type_name(spec)}. Nest them in dicts and tuples, as the elements are."
        )
    return spec


def _for_tensorflow(structure: trees.Structure) -> trees.Structure:
    """Dataclasses become dicts."""
    if structure is None:
        return None
    kind, children = structure
    if isinstance(kind, trees.Container) and not issubclass(kind.cls, tuple):
        kind = kind.names
    return kind, tuple(map(_for_tensorflow, children))


def _first_elements(loader: Loader[Any]) -> list[Any]:
    """The loader is put back to where it was, so none of them is lost."""
    elements = iter(loader)
    start = loader.state_dict()
    first = list(itertools.islice(elements, SAMPLED_ELEMENTS))
    if not first:  # a state from an epoch's end
        first = list(itertools.islice(loader, SAMPLED_ELEMENTS))
    loader.load_state_dict(start)
    if not first:
        raise DataError(
            "hr.as_tf_dataset expected an element to infer the signature from, but the loader "
            "gives none. Pass signature=."
        )
    return first


def _inferred(tf: Any, elements: list[Any], padded: bool) -> Any:
    samples = [_by_path(element, _as_array) for element in elements]
    specs = []
    for sample in samples:
        if sample.keys() != samples[0].keys():
            raise _other_fields(list(samples[0]), list(sample))
    for path, first in samples[0].items():
        shapes = [sample[path].shape for sample in samples]
        shape: list[int | None] | None = None
        if len(set(map(len, shapes))) == 1:
            shape = [
                None if axis <= padded or len(set(sizes)) > 1 else sizes[0]
                for axis, sizes in enumerate(zip(*shapes, strict=True))
            ]
        specs.append(tf.TensorSpec(shape, _tf_dtype(tf, first, path)))
    return trees.unflatten(trees.flatten(elements[0])[1], specs)


def _by_path(tree: Any, convert: Callable[[Any, str], Any]) -> dict[str, Any]:
    leaves, structure = trees.flatten(tree)
    pairs = zip(trees.paths(structure), leaves, strict=True)
    return {path: convert(leaf, path) for path, leaf in pairs}


def _as_array(leaf: Any, path: str) -> Array:
    if tensors.is_tensor(leaf):  # TensorFlow has taught NumPy the names of all their dtypes
        return tensors.as_array(leaf.detach().cpu()).view(tensors.dtype_name(leaf.dtype))
    if has_mask(leaf):
        raise _no_tensor(path, "a masked array")
    try:
        array = np.asarray(leaf)
    except ValueError:
        raise _no_tensor(path, "a list of unequal shapes") from None
    # NumPy's own strings lose trailing zeros.
    return np.array(leaf, object) if array.dtype.kind in "SUT" else array


def _tf_dtype(tf: Any, array: Array, path: str) -> Any:
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise _no_tensor(path, type_name(item))
        return tf.string
    try:
        return tf.as_dtype(array.dtype.newbyteorder("="))
    except TypeError:
        raise _no_tensor(path, str(array.dtype)) from None


def _narrowed(array: Array, dtype: np.dtype[Any]) -> Array:
    """Python's numbers have 64 bits, and most signatures ask for 32."""
    kinds = array.dtype.kind + dtype.kind
    if kinds not in ("ff", "ii", "iu", "ui", "uu"):
        return array
    narrow = array.astype(dtype, copy=False)
    return narrow if narrow is array or kinds == "ff" or np.array_equal(narrow, array) else array


def _fitted(tf: Any, array: Array, spec: Any, path: str, given: bool) -> Array:
    """TensorFlow would cast a float to an integer without a word."""
    if given:
        array = _narrowed(array, np.dtype(spec.dtype.as_numpy_dtype))
    dtype = _tf_dtype(tf, array, path)
    castable = dtype == spec.dtype or (
        tf.string not in (dtype, spec.dtype) and np.can_cast(array.dtype, spec.dtype.as_numpy_dtype)
    )
    if not (castable and spec.shape.is_compatible_with(array.shape)):
        raise DataError(
            f"hr.as_tf_dataset expected {spec.dtype.name} of shape {spec.shape} in "
            f"{describe_path(path)}, but got {dtype.name} of shape {array.shape}. Make them alike "
            "in a map, or pass signature= with None for each axis that varies."
        )
    return array


def _no_tensor(path: str, got: str) -> DataError:
    return DataError(
        f"hr.as_tf_dataset expected numbers or text in {describe_path(path)}, but got {got}. "
        "Convert or drop that field in a map first."
    )


def _other_fields(expected: list[str], got: list[str]) -> DataError:
    return DataError(
        f"hr.as_tf_dataset expected the fields {expected} in each element, but got {got}. "
        "Make them alike in a map first."
    )
