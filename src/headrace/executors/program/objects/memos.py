"""Functions that remember their results, as `functools.cache` makes them."""

import functools
import gc
from collections.abc import Callable
from typing import Any

Memoised: Any = type(functools.cache(len))

MOST_SINGLETONS = 8

Results = list[tuple[tuple[str, ...], Any]]


class _CountingClear:
    def __init__(self, function: Any) -> None:
        self._clear = function.cache_clear
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        self._clear()


def times_cleared(function: Any) -> int:
    """Counts from the first call of this. If only workers fill a cache, nothing else tells."""
    if type(function.cache_clear) is not _CountingClear:
        function.cache_clear = _CountingClear(function)
    return function.cache_clear.count


def singletons_of(function: Any) -> Results:
    """What it holds for no arguments or for names, if it is an accessor such as `get_settings()`.

    The trainer may have edited such an object, which a new call in a worker would not show.
    """
    _, _, bound, size = function.cache_info()
    for cache in gc.get_referents(function) if 0 < size <= MOST_SINGLETONS else ():
        if type(cache) is not dict or not cache or cache is vars(function):
            continue
        # A bounded cache refers to its results too, and those may be dicts.
        if bound is None or type(next(iter(cache.values()))).__name__ == "_lru_list_elem":
            calls = [key if type(key) is tuple else (key,) for key in cache]
            return [(call, function(*call)) for call in calls if set(map(type, call)) <= {str}]
    return []


def reduce_memoised(function: Any, results: Results) -> tuple[Any, ...]:
    arguments = function.__wrapped__, function.cache_parameters()
    return _memoised, arguments, results, None, None, _remember


def _memoised(wrapped: Callable[..., Any], options: dict[str, Any]) -> Any:
    given: list[Any] = []

    def call(*arguments: Any, **keywords: Any) -> Any:
        return given.pop() if given else wrapped(*arguments, **keywords)

    made: Any = functools.wraps(wrapped)(functools.lru_cache(**options)(call))
    made._given = given
    return made


def _remember(made: Any, results: Results) -> None:
    """A cache can be filled only by calls."""
    given = vars(made).pop("_given")
    for call, result in results:
        given.append(result)
        made(*call)
