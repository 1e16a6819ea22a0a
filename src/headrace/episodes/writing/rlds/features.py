"""Compares the fields of episodes, and describes them as TFDS does in features.json."""

from typing import Any

from headrace.episodes.rlds import STEPS
from headrace.episodes.writing.contents import UNLIKE_COLUMNS, refuse_unlike
from headrace.formats.tfds.schema import Leaf, Shape

_PACKAGE = "tensorflow_datasets.core.features"
_UNLIKE_META = (
    "RLDS needs the same in each, so add, convert or remove it with episode.replace({}, meta=...)."
)


def as_leaf(saved: Any) -> Leaf:
    """From JSON, which has made lists of its tuples."""
    return Leaf._make(tuple(each) if isinstance(each, list) else each for each in saved)


def merged(own: list[Leaf], first: list[Leaf], whose: str, *, may_widen: bool) -> list[Leaf]:
    """The fields that hold both. With `may_widen`, a list in the meta may differ in length."""
    by_names = {leaf.names: leaf for leaf in own}
    if may_widen:
        first = [_widened(leaf, by_names.get(leaf.names, leaf)) for leaf in first]
    known = {leaf.names: leaf for leaf in first}
    own = [_fitted(leaf, known.get(leaf.names, leaf)) for leaf in own]
    refuse_unlike(_columns(own), _columns(first), whose, "column", UNLIKE_COLUMNS)
    refuse_unlike(_meta(own), _meta(first), whose, "meta field", _UNLIKE_META)
    return first


def _widened(leaf: Leaf, other: Leaf) -> Leaf:
    are_lists = not leaf.levels and len(leaf.shape) == len(other.shape) == 1
    return leaf._replace(shape=(None,)) if are_lists and leaf.shape != other.shape else leaf


def _fitted(leaf: Leaf, known: Leaf) -> Leaf:
    """With the shape of `known`, where that leaves sizes open and the record is no different."""
    sizes = zip(leaf.shape, known.shape, strict=False)
    fits = len(leaf.shape) == len(known.shape) and all(want in (None, got) for got, want in sizes)
    is_stored_alike = leaf.storage == "image" or known.shape.count(None) < 2
    return leaf._replace(shape=known.shape) if fits and is_stored_alike else leaf


def _columns(leaves: list[Leaf]) -> dict[str, str]:
    steps = (leaf for leaf in leaves if leaf.names[0] == STEPS)
    return {"/".join(leaf.names[1:]): _described(leaf, leaf.levels[1:]) for leaf in steps}


def _meta(leaves: list[Leaf]) -> dict[str, str]:
    others = (leaf for leaf in leaves if leaf.names[0] != STEPS)
    return {"/".join(leaf.names): _described(leaf, leaf.levels) for leaf in others}


def _described(leaf: Leaf, levels: Shape) -> str:
    kind = "text" if leaf.dtype == "string" else leaf.dtype
    how = {"none": "", "image": " in image files"}.get(leaf.storage, f" as {leaf.storage}")
    return f"{'a sequence of ' * len(levels)}{kind} of shape {leaf.shape}{how}"


def document_of(leaves: list[Leaf]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for leaf in leaves:
        group = tree
        for name in leaf.names[:-1]:
            group = group.setdefault(name, {})
        group[leaf.names[-1]] = leaf
    document = _feature(tree)
    fields = document["featuresDict"]["features"]
    steps = {"feature": fields[STEPS], "length": "-1"}
    fields[STEPS] = _of_class("dataset_feature.Dataset", "sequence", steps)
    return document


def _feature(part: dict[str, Any] | Leaf) -> dict[str, Any]:
    if isinstance(part, dict):
        children = {name: _feature(each) for name, each in part.items()}
        return _of_class("features_dict.FeaturesDict", "featuresDict", {"features": children})
    sizes = [str(-1 if size is None else size) for size in part.shape]
    body = {"shape": {"dimensions": sizes} if sizes else {}, "dtype": part.dtype}
    if part.storage == "image":
        return _of_class("image_feature.Image", "image", body | {"encodingFormat": "png"})
    if part.dtype == "string" and not sizes:
        return _of_class("text_feature.Text", "text", {})
    return _of_class("tensor_feature.Tensor", "tensor", body | {"encoding": part.storage})


def _of_class(name: str, key: str, body: dict[str, Any]) -> dict[str, Any]:
    return {"pythonClassName": f"{_PACKAGE}.{name}", key: body}
