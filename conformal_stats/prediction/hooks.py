"""Where a feature puts a plot or tables of its own in place of those of an ordinary fit."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from conformal_stats.display.summary import Block
from conformal_stats.fitting.fitted import Fitted

# Each is called with the fit, `x`, `levels`, `back_transform` and `ax`. It returns the Axes that
# it drew on, or None for a fit that is not its own.
PLOTS_INSTEAD: list[Callable[..., Any]] = []

# Each returns what a summary shows in place of held-out scores, widths and coverage, or None.
HELD_OUT_INSTEAD: list[Callable[[Fitted, Fraction], list[Block] | None]] = []
