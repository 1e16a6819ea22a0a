"""The ways to turn payloads into elements, whatever container the payloads came from."""

import difflib
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from headrace.data.blocks import Block, Column, Columns, Rows
from headrace.data.keys import Keys
from headrace.formats import _records
from headrace.formats._records import ColumnDecoder, Decoder, Kind, PayloadDecoder, Refusal
from headrace.formats.records.features import Feature
from headrace.support.tags import tagged

D = TypeVar("D", bound=Decoder)

_KINDS = {"O": Kind.BYTES, "f": Kind.FLOAT, "b": Kind.INT64, "i": Kind.INT64, "u": Kind.INT64}
_DTYPE_FOR = {"bytes": "'bytes' or 'str'", "float": "'float32'", "int64": "'int64'"}
_KEYS_SHOWN = 20


class Decoding(Generic[D]):
    """An immutable recipe. Each read makes a decoder of its own, feeds it and takes blocks out."""

    def decoder(self) -> D:
        raise NotImplementedError

    def take(self, decoder: D, keys: Keys) -> Block:
        """The decoder's rows, which leaves it empty."""
        raise NotImplementedError

    def explain(self, refusal: Refusal) -> str:
        return (
            "expected an Example or a SequenceExample, but the record does not parse as either. "
            "Pass raw=True to get its bytes."
        )


@tagged("formats.examples.Whole")
class WholeRecords(Decoding[PayloadDecoder]):
    """Each payload as bytes if `raw`, or else as a dict of all that it holds."""

    def __init__(self, *, raw: bool) -> None:
        self.raw = raw

    def decoder(self) -> PayloadDecoder:
        return PayloadDecoder(examples=not self.raw)

    def take(self, decoder: PayloadDecoder, keys: Keys) -> Block:
        return Rows(decoder.take(), keys)


@tagged("formats.examples.Selected")
class SelectedFeatures(Decoding[ColumnDecoder]):
    """The given features, as columns."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        _check(features)
        self.features = dict(features)
        self._specs = [_spec(name, feature) for name, feature in features.items()]
        self._layouts = [_FeatureShaper(feature) for feature in features.values()]

    def __reduce__(self) -> tuple[Any, ...]:
        return SelectedFeatures, (self.features,)

    def decoder(self) -> ColumnDecoder:
        return ColumnDecoder(self._specs)

    def take(self, decoder: ColumnDecoder, keys: Keys) -> Block:
        parts = zip(self.features, self._layouts, decoder.take(), strict=True)
        tree = {name: layout.column(len(keys), *flat) for name, layout, flat in parts}
        return Columns.from_tree(tree, keys)

    def explain(self, refusal: Refusal) -> str:
        if refusal.reason == "malformed":
            return super().explain(refusal)
        name, feature = list(self.features.items())[refusal.column]
        step = f"step {refusal.step} of " if refusal.step >= 0 else ""
        return f"{step}feature {name!r} {_mismatch(name, feature, refusal)}"


class _FeatureShaper:
    """Gives a feature's flat values their dtype and shape."""

    def __init__(self, feature: Feature) -> None:
        self._dtype = feature._array_dtype
        self._shape = _native_shape(feature)
        self._default = None if feature.default is ... else np.array(feature.default, self._dtype)

    def column(
        self,
        rows: int,
        values: np.ndarray[Any, Any],
        defaulted: list[int],
        ends: list[int],
        step_counts: list[int],
        step_sizes: list[int],
    ) -> Column:
        if values.dtype != self._dtype:
            with np.errstate(invalid="ignore", under="ignore"):  # signalling NaNs, tiny floats
                values = values.astype(self._dtype)
        if not ends:
            values = values.reshape(rows, *self._shape)
            if defaulted:
                values[defaulted] = self._default
            return values.tolist() if values.ndim == 1 and values.dtype.kind == "O" else values
        flat = [values[start:stop] for start, stop in pairwise([0, *ends])]
        if not step_counts:
            return flat if len(self._shape) == 1 else [row.reshape(self._shape) for row in flat]
        column: list[Any] = []
        done = 0
        for row, count in zip(flat, step_counts, strict=True):
            if count < 0:
                column.append(row.reshape(self._shape))
            else:
                column.append(self._steps(row, step_sizes[done : done + count]))
                done += count
        return column

    def _steps(self, row: np.ndarray[Any, Any], sizes: list[int]) -> list[Any]:
        steps, start = [], 0
        for size in sizes:
            steps.append(row[start : start + size].reshape(self._shape[1:]))
            start += size
        return steps


def _check(features: object) -> None:
    example = "{'label': hr.Feature('int64')}"
    if not isinstance(features, Mapping):
        raise TypeError(f"features is a dict such as {example}, but got {type(features).__name__}.")
    if not features:
        raise ValueError(f"features is empty. Name some, as in {example}, or omit it to read all.")
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, Feature):
            raise TypeError(
                f"features maps names to Features, as in {example}, "
                f"but it maps {name!r} to a {type(feature).__name__}."
            )


def _native_shape(feature: Feature) -> tuple[int, ...]:
    return tuple(-1 if size is None else size for size in feature.shape)


def _spec(name: str, feature: Feature) -> _records.ColumnSpec:
    dtype = feature._array_dtype
    if dtype.kind in "iu" and dtype.itemsize < 8:
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    else:
        least, most = (0, 1) if dtype.kind == "b" else (-(2**63), 2**63 - 1)
    return _records.ColumnSpec(
        name,
        _KINDS[dtype.kind],
        _native_shape(feature),
        has_default=feature.default is not ...,
        is_text=feature.dtype == "str",
        is_half=feature.dtype == "float16",
        least=least,
        most=most,
    )


def _mismatch(name: str, feature: Feature, refusal: Refusal) -> str:
    found = refusal.found
    give_default = f"If some records lack it, give {feature} a default."
    match refusal.reason:
        case "missing":
            return f"is missing: {_keys_instead(name, sorted(set(found)))} {give_default}"
        case "no kind":
            return f"is missing: its key is there, but holds nothing. {give_default}"
        case "kind":
            expected = _KINDS[feature._array_dtype.kind].name.lower()
            return (
                f"should hold {expected} values for {feature}, but holds {found[0]} values. "
                f"Give it the dtype {_DTYPE_FOR[found[0]]}."
            )
        case "count":
            return _wrong_count(feature, int(found[0]), in_step=refusal.step >= 0)
        case "steps" if feature.shape:
            return (
                f"should have {feature.shape[0]} steps for {feature}, but is a feature list of "
                f"{found[0]}. The first axis counts the steps; make it None if they vary."
            )
        case "steps":
            return (
                f"should be one value for {feature}, but is a feature list of {found[0]} steps. "
                "Give it a shape whose first axis counts the steps, such as (None,)."
            )
        case "not a list":
            return (
                f"should be a feature list for {feature}, but is a plain feature, whose shape can "
                "vary in one axis only."
            )
        case "range":
            return (
                f"should fit {feature.dtype}, but holds {found[0]}. Give it a wider dtype, such as "
                f"{'float32' if feature.dtype == 'float16' else 'int64'!r}."
            )
        case _:
            return (
                "should be UTF-8 text for the dtype 'str', but is not. Give it the dtype 'bytes'."
            )


def _keys_instead(name: str, keys: list[str]) -> str:
    if not keys:
        return "the record has no features. Pass raw=True if it is not an Example."
    more = f" and {len(keys) - _KEYS_SHOWN:,} more" if len(keys) > _KEYS_SHOWN else ""
    near = difflib.get_close_matches(name, keys[:1000], n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return f"the record has {', '.join(repr(key[:80]) for key in keys[:_KEYS_SHOWN])}{more}.{guess}"


def _wrong_count(feature: Feature, count: int, *, in_step: bool) -> str:
    shape = feature.shape[1:] if in_step else feature.shape
    size = math.prod(size for size in shape if size is not None)
    expected = f"a multiple of {size}" if None in shape else str(size)
    fixed, varying = ((None, count), (None, None)) if in_step else ((count,), (None,))
    return (
        f"should hold {expected} value{'s' * (size != 1)} for {feature}, but holds {count}. "
        f"Give it the shape {f'{fixed}, or ' if count else ''}{varying} if the size varies."
    )
