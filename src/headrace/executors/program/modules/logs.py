"""Brings what workers log to the trainer's handlers.

A worker's loggers get the trainer's levels. Each that has handlers in the trainer gets, in place
of its own, one that sends records there. The trainer handles them as it receives its elements.
"""

import logging
import marshal
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.protocol.messages import Logged

_sender: tuple[int, Callable[[Logged], object]] | None = None


class _LoggerSetup(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    is_handled: bool
    is_plain: bool
    """If not, a library makes the logger with its own class, so a worker must not make it."""


_UNTOUCHED = 0, True, False, False


def send_through(send: Callable[[Logged], object] | None) -> None:
    """Sets where a worker's records go. With None, as after a hang-up, warnings go to stderr."""
    global _sender
    _sender = None if send is None else (os.getpid(), send)


def configuration(logging: Any) -> tuple[dict[str, _LoggerSetup], int, bool]:
    loggers = {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if isinstance(logger, logging.Logger) and name.partition(".")[0] != "ray":
            handled = any(type(each) is not logging.NullHandler for each in logger.handlers)
            state = logger.level, logger.propagate, logger.disabled, handled
            if state != _UNTOUCHED or not name:
                loggers[name] = _LoggerSetup(*state, not name or type(logger) is logging.Logger)
    return loggers, logging.root.manager.disable, logging._warnings_showwarning is not None


_configured: set[str] = set()


def configure(logging: Any, given: tuple[dict[str, _LoggerSetup], int, bool]) -> None:
    loggers, disabled_below, captures_warnings = given
    reset = dict.fromkeys(_configured, _LoggerSetup(*_UNTOUCHED, True))
    for name, wanted in (reset | loggers).items():
        if wanted.is_plain or isinstance(logging.root.manager.loggerDict.get(name), logging.Logger):
            logger = logging.getLogger(name)
            logger.level, logger.propagate, logger.disabled = wanted[:3]
            others = [each for each in logger.handlers if each is not _forwarder]
            logger.handlers = [_forwarder] if wanted.is_handled else others
            _configured.add(name)
    logging.disable(disabled_below)  # which also makes each logger look at its level again
    logging.captureWarnings(captures_warnings)


class _Forwarder(logging.Handler):
    def emit(self, record: Any) -> None:
        if vars(record).get("_forwarded"):  # by a logger below this one
            return
        try:
            self.format(record)  # which sets its `message` and `exc_text`
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            record._forwarded = True
            if _sender is not None and _sender[0] == os.getpid():
                _sender[1](Logged({name: _plain(each) for name, each in fields.items()}))
            elif record.levelno >= logging.WARNING:
                logging.lastResort.handle(record)  # type: ignore[union-attr]
        except Exception:
            self.handleError(record)


_forwarder = _Forwarder()


def _plain(value: Any) -> Any:
    """The trainer may not be able to unpickle what the user has passed as `extra`."""
    try:
        return value if type(marshal.loads(marshal.dumps(value))) is type(value) else str(value)
    except ValueError:
        return str(value)


def handle(message: Logged) -> None:
    """Gives a worker's record to the trainer's handlers."""
    record = logging.makeLogRecord(message.fields)
    logging.getLogger(record.name).handle(record)
