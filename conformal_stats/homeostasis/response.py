"""The `response` check: whether new responses fall outside their intervals too often."""

import numpy as np

from conformal_stats.homeostasis.checks import Check

# The expected coverage is itself a rough figure, so the odds of a miss may be this much higher.
_ALLOWANCE = 1.5


def check_response(
    observed: float, owed: float, new_effective: float, old_effective: float
) -> Check:
    """A one-sided binomial test that the `observed` coverage is clearly under what is `owed`.

    The new and the calibration rows each have an effective number, and both add their noise.
    The statistic is the shortfall, in standard errors.
    """
    from scipy.special import betainc

    rows = 1 / (1 / new_effective + 1 / old_effective)
    least = owed / (owed + _ALLOWANCE * (1 - owed))
    std_error = np.sqrt(owed * (1 - owed) / rows) + 1e-12
    covered = observed * rows
    pvalue = betainc(rows - covered, covered + 1, 1 - least) if observed < 1 else 1.0
    return Check(float((owed - observed) / std_error), float(pvalue))
