"""Refuses `hash()` of text in a worker, where it would give other numbers than in the trainer.

Each interpreter salts those hashes anew unless `PYTHONHASHSEED` was set at its start, and the salt
cannot be handed on. Buckets or splits by such a hash would silently disagree with the trainer's.
"""

import sys
from pathlib import PurePath
from typing import Any

from headrace.support.errors import PipelineError

_PROBE = "headrace"


class TrainersHash:
    """It stands for `hash` among the globals of the user's code."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _like, (hash(_PROBE),)


TRAINERS_HASH = TrainersHash()


def _like(probe_in_trainer: int) -> Any:
    return hash if hash(_PROBE) == probe_in_trainer else _hash_of_no_text


def _hash_of_no_text(value: Any) -> int:
    # What `__hash__` gives only serves the dicts and sets of this process.
    if _has_text(value) and sys._getframe(1).f_code.co_name != "__hash__":
        raise PipelineError(
            f"The pipeline calls hash({value!r:.60}), but Python hashes text differently in each "
            "process and each run, so workers would disagree with the trainer. Use "
            "zlib.crc32(text.encode()), or start Python with PYTHONHASHSEED=0 in its environment."
        )
    return hash(value)


def _has_text(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes | PurePath)
