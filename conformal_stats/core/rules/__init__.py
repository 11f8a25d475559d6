"""From atoms and a level to cutoffs. A module whose rule belongs to a fit registers it."""

from conformal_stats.core.rules import conditional, cqr
