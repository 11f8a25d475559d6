"""The rule behind `by="~ terms"`: each row gets its own cutoff, from a quantile regression.

References
----------
Gibbs, Cherian and Candès (2023), "Conformal prediction with conditional guarantees", arXiv
2305.12616.
"""

from fractions import Fraction
from weakref import WeakKeyDictionary

import numpy as np

from conformal_stats.arrays import Floats
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.methods.base import Method
from conformal_stats.core.methods.calibration import Calibration
from conformal_stats.core.ranks import Side, Sign, Tail
from conformal_stats.core.request import BY_FORMULA, Request
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.base import RULES, FitRule, ends_at
from conformal_stats.core.rules.conditional.cutoffs import ConditionalCutoffs
from conformal_stats.core.scores.base import Score
from conformal_stats.errors import ConformalError

_ALTERNATIVE = 'For groups, give `by` a column. For even coverage along x, use scale="auto".'


@RULES.register
class ConditionalRule(FitRule):
    """Gives each row the cutoff of a quantile regression of the scores on the terms of `by`."""

    name = "conditional"
    precedence = 4
    arguments = (BY_FORMULA,)
    default_method = "split"
    intervals_only = (
        "A formula as `by` gives intervals only, and does not combine with {asked}. " + _ALTERNATIVE
    )
    cause_of_unbounded = "too few calibration rows are like them in the terms of `by`"
    cause_of_crossing = "the terms of `by` lie outside the calibration rows'"

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self._regressions: dict[tuple[Fraction, Side, Sign], ConditionalCutoffs] = {}
        # Both ends of a symmetric interval have the same cutoff.
        self._half_widths: WeakKeyDictionary[Atoms, dict[Fraction, Floats]] = WeakKeyDictionary()

    @classmethod
    def claims(cls, request: Request, score: Score, named: Method | None) -> bool:
        return request.has(BY_FORMULA)

    @classmethod
    def check(cls, method: Method) -> None:
        request = method.request
        obstacles = {
            "`time`": request.has("time"),
            "`cluster`": request.has("cluster"),
            "`sampling`": request.has("sampling"),
            'score="cqr"': method.score.depends_on_level,
            f"the {request.family.name} family": not request.family.is_ordered
            or request.family.is_censored,
            f'method="{method.name}", as it needs "split"': not method.has_one_model,
        }
        for obstacle, is_present in obstacles.items():
            if is_present:
                raise ConformalError(
                    f"A formula as `by` does not combine with {obstacle}. {_ALTERNATIVE}"
                )

    def end(self, atoms: Atoms, rows: Rows | None, tail: Tail, side: Side, sign: Sign) -> Floats:
        assert isinstance(atoms, FixedAtoms)
        assert isinstance(tail, Fraction)
        if sign is Sign.KEPT:
            cutoffs = self._cutoffs(atoms, rows, tail, side, sign)
        else:
            known = self._half_widths.setdefault(atoms, {})
            if tail not in known:
                known[tail] = self._cutoffs(atoms, rows, tail, Side.UPPER, Sign.POSITIVE)
            cutoffs = np.maximum(known[tail], 0.0)
        return ends_at(atoms.map, cutoffs, side)

    def _cutoffs(
        self, atoms: FixedAtoms, rows: Rows | None, tail: Fraction, side: Side, sign: Sign
    ) -> Floats:
        key = (tail, side, sign)
        if key not in self._regressions:
            terms = self.calibration.rows.roles["by_x"][self.calibration.scored]
            scores = side * atoms.pool.signed(sign)
            self._regressions[key] = ConditionalCutoffs(terms, scores, float(1 - tail))
        regression = self._regressions[key]
        return regression.held_out() if rows is None else regression.at(rows.roles["by_x"])
