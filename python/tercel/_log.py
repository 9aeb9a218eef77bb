"""Passes the library's log messages to a logger of the standard library."""

import atexit
import logging

from ._library import LOGGER, library

_WARNING = 2  # TERCEL_LOG_WARNING
_logger: logging.Logger | None = None


def _forward(_: object, level: int, message: bytes) -> None:
    if logger := _logger:
        logger.log(logging.WARNING if level >= _WARNING else logging.INFO, "%s", message.decode(errors="replace"))


_CALLBACK = LOGGER(_forward)  # never replaced, since another thread may be about to call it


def set_logger(logger: logging.Logger | None) -> None:
    """Sends the library's messages, from any thread, to this logger. None, the default, makes it silent."""
    global _logger
    _logger = logger
    library.tercel_set_logger(_CALLBACK if logger else None, None)


atexit.register(set_logger, None)  # the library's threads must not call into an interpreter that is shutting down
