"""Keeps downloads from the Hugging Face hub out of the log."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_CLIENTS = ("httpx", "httpx2")  # Which one `huggingface_hub` uses depends on its release.


@contextlib.contextmanager
def quiet_requests() -> Iterator[None]:
    """Importing Paddle lowers the root logger to INFO, at which the HTTP client reports every request.

    This drops those of this thread and of any new ones, unless the user has asked for DEBUG or set the client's level.
    """
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def is_wanted(record: logging.LogRecord) -> bool:
        is_asked_for = logging.getLogger(record.name).level or logging.root.level < logging.INFO
        return bool(is_asked_for) or record.levelno > logging.INFO or threading.get_ident() in others

    for name in _CLIENTS:
        logging.getLogger(name).addFilter(is_wanted)
    try:
        yield
    finally:
        for name in _CLIENTS:
            logging.getLogger(name).removeFilter(is_wanted)
