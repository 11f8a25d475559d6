"""Rules that a call chooses, and that last as long as its fit."""

from fractions import Fraction

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.choices import Registry
from conformal_stats.core.distribution import Rule
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.methods.base import Calibration, Method
from conformal_stats.core.ranks import Side
from conformal_stats.core.request import Part, Request
from conformal_stats.core.scores.base import Score

RULES: Registry[type["FitRule"]] = Registry("rule")


class FitRule(Rule, Part):
    """The rule of a fit. This one, the rank rule, serves unless another claims the call.

    A subclass needs `name`, `claims`, and whatever of `Rule` it changes: usually `end`.
    """

    name = "rank"

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        """Whether it serves this call. `named` is the method, if the user named one."""
        return cls.is_chosen(request)

    @classmethod
    def check(cls, method: Method) -> None:
        """Raise if it does not combine with the method, or with the rest of its call."""

    def scores(self, alpha: Fraction) -> Floats:
        """The calibration rows' scores, which under some rules depend on the level."""
        return self.calibration.scores


def ends_at(score_map: ScoreMap, cutoffs: Floats, side: Side) -> Floats:
    """The responses whose scores lie `cutoffs` out on one side. An infinite one bounds nothing."""
    is_finite = np.isfinite(cutoffs)
    ends = score_map.response(side * np.where(is_finite, cutoffs, 0.0))
    return np.where(is_finite, ends, side * np.inf)
