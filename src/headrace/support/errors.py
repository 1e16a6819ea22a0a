"""The exceptions that Headrace raises on its own account."""


class HeadraceError(Exception):
    """The base of every exception of Headrace's own.

    An exception from a function of yours keeps its own type.

    >>> try:
    ...     list(hr.zip([hr.range(2), hr.range(3)]))
    ... except hr.HeadraceError as error:
    ...     type(error).__name__
    'DataError'
    """


class DataError(HeadraceError):
    """The data is corrupt, or is not what the pipeline was told to expect.

    >>> lines = hr.source([{"tokens": [1, 2]}, {"tokens": [1, 2, 3]}])
    >>> len(list(lines.pack(2).skip_errors(1, hr.DataError)))  # the second is too long
    1
    """


class StateError(HeadraceError):
    """A saved state does not fit the loader that it was given to.

    >>> state = hr.range(10).prefetch().state_dict()
    >>> try:
    ...     hr.range(11).prefetch().load_state_dict(state)
    ... except hr.StateError:
    ...     print("The data has changed.")
    The data has changed.
    """


class WorkerDied(HeadraceError, RuntimeError):
    """A process that ran part of the pipeline ended without finishing its work.

    A loader first redoes that work where it can, with a warning, a bounded number of times.

    >>> import os, warnings
    >>> with warnings.catch_warnings(action="ignore"):
    ...     try:
    ...         list(hr.range(1).map(os._exit).prefetch(workers=1))
    ...     except hr.WorkerDied:
    ...         print("This element ends every worker.")
    This element ends every worker.
    """


class PipelineError(HeadraceError):
    """The pipeline cannot run as written, or one of its values cannot leave its process.

    >>> try:
    ...     list(hr.range(9).shuffle().cache())
    ... except hr.PipelineError:
    ...     print("Shuffle after the cache, so that each epoch differs.")
    Shuffle after the cache, so that each epoch differs.
    """


class Breakdown(BaseException):
    """For the loader, which acts on it. It is no `Exception`, so that no stage can swallow it."""


class Diverged(Breakdown):
    """Stage `args[0]` has made other elements in a replay than it did the first time."""
