"""Call statsmodels without its warnings, and without silencing any other thread."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)


class _MatchesWhenQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_quiet.get()


class _Silenced(Warning, metaclass=_MatchesWhenQuiet):
    """A category that holds every warning inside `quietly`, and none elsewhere."""


@contextmanager
def quietly() -> Iterator[None]:
    """Silence Python's and numpy's warnings in this thread alone.

    `warnings.catch_warnings` swaps the filters of the whole process, and threads that overlap
    restore each other's. The rule used here matches nothing in another thread, and is taken
    back at the end. Import statsmodels first, as that puts its own rules in front.
    """
    rule = ("ignore", None, _Silenced, None, 0)
    filters = warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, rule)
    token = _is_quiet.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _is_quiet.reset(token)
        # Another thread may have reset the filters meanwhile.
        with suppress(ValueError):
            filters.remove(rule)
