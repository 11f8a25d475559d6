"""From atoms and a level to cutoffs. A module whose rule belongs to a fit registers it."""

from conformal_stats.core.rules import band, conditional
from conformal_stats.core.scores import auto

__all__ = ["auto", "band", "conditional"]
