"""The errors and warnings that reach users."""

from collections.abc import Iterator
from contextlib import contextmanager


class BapipeError(Exception):
    """Base of every error that bapipe-hls raises on purpose."""


class InputError(BapipeError, ValueError):
    """Something that the user can mend. The message says what, where, and what to do next."""


class RunError(BapipeError, RuntimeError):
    """A run that had started could not go on."""


class PlanWarning(UserWarning):
    """One of a plan's `warnings`, raised by `plan` and `load_plan`."""


@contextmanager
def about(file: object) -> Iterator[None]:
    """Starts the message of any InputError with the file that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
