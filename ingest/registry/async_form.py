"""The common part of the async classes, by which a blocking call can take one of them as an argument."""

from typing import Generic, TypeVar

_T = TypeVar("_T", covariant=True)


class AsyncForm(Generic[_T]):
    """The async form of the object `blocking`, which does all the work."""

    blocking: _T


def blocking_form(given: _T | AsyncForm[_T]) -> _T:
    return given.blocking if isinstance(given, AsyncForm) else given
