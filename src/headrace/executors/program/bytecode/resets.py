"""Notices resets that leave no trace in the trainer.

Only workers fill a cache, so the trainer's is as empty after its `cache.clear()` as it was before.
Where the trainer's code has such a reset, the empty value is sent anew for each epoch.
"""

from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from headrace.executors.program.bytecode import index, names, writes


def is_blank(value: Any) -> bool:
    kind = type(value)
    is_container = kind in (dict, list, set) or kind.__module__ == "collections"
    return value is None or (is_container and not value)


def names_reset(blank: Iterable[str], run_by_workers: list[FunctionType]) -> set[str]:
    """The `blank` names that workers fill, and that other code empties."""
    codes = {code for function in run_by_workers for code in names.nested(function.__code__)}
    filled = {write.path[-1] for code in codes for write in writes.writes_in(code)}
    return {
        name
        for name in filled.intersection(blank)
        for write in index.writes_to(name)
        if write.kind is not writes.WriteKind.EDIT
        and write.code not in codes
        and _may_reset(write.code)
    }


def _may_reset(code: CodeType) -> bool:
    """A `close` method does not count, as each worker would only open its handle again."""
    return not code.co_name.lstrip("_").startswith("close") and (
        not code.co_name.startswith("__") and index.is_called(code)
    )
