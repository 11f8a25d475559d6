"""From atoms and a level to cutoffs. A module whose rule belongs to a fit registers it."""

import conformal_stats.core.rules.band
import conformal_stats.core.rules.conditional.rule
