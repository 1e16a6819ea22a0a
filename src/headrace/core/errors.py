"""The exceptions that Headrace raises on its own account."""


class HeadraceError(Exception):
    """The base of every exception of Headrace's own."""


class DataError(HeadraceError):
    """The data is corrupt, or is not what the pipeline was told to expect."""


class StateError(HeadraceError):
    """A saved state does not fit the loader that it was given to."""


class WorkerDied(HeadraceError):
    """A process that ran part of the pipeline ended without finishing its work."""


class PipelineError(HeadraceError):
    """The pipeline cannot run as written, or one of its values cannot leave its process."""


class Breakdown(BaseException):
    """For the loader, which acts on it. It is no `Exception`, so that no stage can swallow it."""
