"""Costly facts of a fit that are worked out once, and last as long as the fit does."""

import functools
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

from conformal_stats.fitting.fitted import Fitted

T = TypeVar("T")


def once_per_fit(find: Callable[[Fitted], T]) -> Callable[[Fitted], T]:
    """Remember a function's answer for each fit. An answer that held its fit would never go."""
    answers: WeakKeyDictionary[Fitted, T] = WeakKeyDictionary()

    @functools.wraps(find)
    def remembered(fitted: Fitted) -> T:
        if fitted not in answers:
            answers[fitted] = find(fitted)
        return answers[fitted]

    return remembered
