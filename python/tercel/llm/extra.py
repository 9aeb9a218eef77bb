"""Says how to get the libraries of the extra `chat` when one is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def chat_extra() -> Iterator[None]:
    """Goes around the imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed: install Tercel with its extra, as in `pip install '.[chat]'`"
        raise ModuleNotFoundError(message, name=error.name) from None
