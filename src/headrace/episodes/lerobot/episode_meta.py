"""An episode's `meta`, with the statistics that its dataset stores."""

import contextlib
import copy
import marshal
from typing import Any

import numpy as np

from headrace.episodes.lerobot import files
from headrace.episodes.meta import LazyMeta
from headrace.storage import FileRef, Stamp
from headrace.support.bounded_cache import BoundedCache
from headrace.support.tags import tagged

Stored = tuple[FileRef, Stamp]

_KEPT_BYTES = 64_000_000

# For each process. Marshalled, so that each episode gets a copy of its own at little cost.
_statistics: BoundedCache[bytes] = BoundedCache(_KEPT_BYTES, len)


@tagged("episodes.lerobot.meta.Meta", reader="lerobot")
class LeRobotMeta(LazyMeta):
    __slots__ = ("_fields", "_statistics")

    def __init__(self, fields: dict[str, Any], statistics: Stored | None) -> None:
        self._fields = fields
        self._statistics = statistics

    def load(self) -> dict[str, Any]:
        meta = copy.deepcopy(self._fields)
        if (stored := self._statistics) is not None:
            data = _statistics.get(stored, lambda: marshal.dumps(_read(stored[0])))
            meta.setdefault("stats", marshal.loads(data))
        return meta


def find_statistics(root: FileRef) -> Stored | None:
    for name in "stats.json", "episodes_stats.jsonl":
        if (path := root / "meta" / name).find():
            return path, path.stamp()
    return None


def _read(path: FileRef) -> dict[str, Any]:
    if path.name == "stats.json":
        return files.read_json(path)
    # Version 2.1 stores only each episode's.
    records = [record.get("stats") for _, record in files.read_json_lines(path)]
    episodes = [each for each in records if isinstance(each, dict)]
    found = {}
    for name in episodes[0] if episodes else ():
        # Some sets lack a feature's statistics in some episodes, or give them other shapes.
        with contextlib.suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
            found[name] = _of_all([each[name] for each in episodes])
    return found


def _of_all(parts: list[dict[str, Any]]) -> dict[str, Any]:
    least, most, means, deviations, counts = (
        np.array([part[key] for part in parts], np.float64)
        for key in ("min", "max", "mean", "std", "count")
    )
    weights = counts.reshape(len(parts))
    mean = np.average(means, 0, weights)
    variance = np.average(deviations**2 + (means - mean) ** 2, 0, weights)
    arrays = {"min": least.min(0), "max": most.max(0), "mean": mean, "std": np.sqrt(variance)}
    return {key: each.tolist() for key, each in arrays.items()} | {"count": [int(weights.sum())]}
