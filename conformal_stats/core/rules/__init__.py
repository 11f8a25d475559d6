"""From atoms and a level to cutoffs. A module whose rule belongs to a fit registers it."""

from conformal_stats.core.rules import adaptive, band, conditional

__all__ = ["adaptive", "band", "conditional"]
