"""The homeostasis diagnostic, worked out for one fit, one reference and some new rows."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.forecast import Bounds
from conformal_stats.core.learners.likelihood import Likelihood
from conformal_stats.core.learners.linear import LinearFit, fit_linear
from conformal_stats.core.rows import Rows
from conformal_stats.core.rule import Rule
from conformal_stats.core.scores.residual_model import ResidualModel
from conformal_stats.errors import ConformalError, held_warnings, listing, warn
from conformal_stats.homeostasis import checks
from conformal_stats.homeostasis.cancellation import (
    cancellation,
    share_beyond_overlap,
    without_noise,
)
from conformal_stats.homeostasis.expected import Truth, expected_coverage
from conformal_stats.homeostasis.reference import Reference
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.variables import encode, telling_columns
from conformal_stats.prediction.intervals import warned_bounds

_PLOTTED_SHIFTS = 5000


class Diagnosis:
    """Without `frame`, the new rows are the fitted ones."""

    def __init__(
        self, fitted: Fitted, frame: pd.DataFrame | None, reference: Any, alpha: Fraction
    ) -> None:
        fitted.check_question("`homeostasis`")
        self.fitted, self.alpha, self.has_new = fitted, alpha, frame is not None
        self.frame = fitted.frame if frame is None else frame
        cases = fitted.cases if frame is None else fitted.reader.read(frame)
        # The default reference is ours, so its troubles are not the user's.
        with held_warnings() as messages:
            self.reference = Reference(fitted, reference)
            self.theirs = self.reference.read(self.frame, cases)
        for message in messages if reference is not None else ():
            warn(message)
        self.cases = cases.narrowed(self.theirs.complete)
        self.old = fitted.cases.narrowed(self.reference.old.complete).rows
        self._encode_variables()
        self.old_truth = self._truth(self.reference.old.rows, slice(len(self.old)))
        self.new_truth = self._truth(self.theirs.rows, slice(len(self.old), None))
        self.noiseless = without_noise(fitted.calibration, self.reference.kept, self.old_truth.mean)
        forecast = fitted.forecast(self.cases.rows)
        self.bounds = warned_bounds(fitted.reader, forecast, self.cases, alpha, None)

    def _encode_variables(self) -> None:
        fitted, reference = self.fitted, self.reference
        names = telling_columns(fitted, self.frame, reference.variables)
        if unseen := [name for name in fitted.scope.lost if name in self.frame.columns]:
            warn(
                f"This fit was loaded from a pickle, which lacks {listing(unseen)}, so a shift "
                "there goes unseen. Give it the whole data again, with fit.update(data=...)."
            )
        old = fitted.frame, np.flatnonzero(reference.old.complete)
        self.variables = encode(
            fitted.reader, names, old, (self.frame, np.flatnonzero(self.cases.complete))
        )
        self.numeric = np.append(self.variables.numeric, True)

    def _truth(self, rows: Rows, part: slice) -> Truth:
        mean = self.reference.fit.mean(rows)
        unit = np.sqrt(self.reference.fit.family.variance(mean) / rows.weighted(np.ones(len(mean))))
        return Truth(mean, unit, np.vstack([self.variables.values[part].T, mean]).T)

    def columns(self) -> dict[str, Floats]:
        """The columns of the table."""
        y, old, ends = self.reference.y, self.old_truth, (self.bounds.lower, self.bounds.upper)
        # Residuals are smaller than errors, by the degrees of freedom spent.
        growth = np.sqrt(len(y) / max(len(y) - self.reference.fit.basis.rank, 1))
        errors = growth * (y - old.mean) / old.unit
        chance = expected_coverage(
            self.fitted.family, errors, old, self.new_truth, self.numeric, ends
        )
        return cancellation(self.noiseless, self.cases.rows, self.new_truth.mean) | {
            "coverage": chance
        }

    def run_checks(self) -> dict[str, checks.Check]:
        variables, old, y = self.variables, self.old_truth, self.reference.y
        covariates = checks.Check()
        if self.has_new:
            covariates = checks.check_covariates(
                variables.values, len(y), variables.owners, variables.numeric
            )
        if len(y) < max(checks.FEWEST_ROWS, self.reference.fit.basis.rank + 5):
            return {"covariates": covariates, "model": checks.Check(), "errors": checks.Check()}
        errors = (y - old.mean) / self._own_unit(old.mean)
        spread = checks.check_spread(errors, old.values, self.numeric)
        return {"covariates": covariates, "model": self._check_model(), "errors": spread}

    def _own_unit(self, mean: Floats) -> Floats:
        model = self.noiseless.model
        assert isinstance(model, ResidualModel)
        return model.unit(self.old, mean)

    def _check_model(self) -> checks.Check:
        method, reference = self.fitted.calibration, self.reference
        learner, rows, y = method.fit, self.old, reference.y
        if not isinstance(learner, LinearFit):
            theirs = reference.calibration
            ours = method.held.fit[reference.kept[method.scored]]
            scored_y, unit = y[theirs.scored], self.old_truth.unit[theirs.scored]
            return checks.check_losses(
                (scored_y - ours) / unit, (scored_y - theirs.held.fit) / unit
            )
        if len(method.fitting) != len(y) or not reference.kept.all():
            learner = fit_linear(rows, y, self.fitted.family)
        problem = Likelihood(replace(rows, x=learner.basis.whiten(rows.x)), y, learner.family)
        eta, added = problem.eta(learner.coordinates), reference.added_columns(rows)
        return checks.check_added_terms(
            problem.rows.x, added, problem.pull(eta), problem.expected_curvature(eta)
        )

    def _mean_width(self, bounds: Bounds) -> float:
        each = bounds.widths
        return float(each.mean()) if len(each) else np.nan

    def _observed_coverage(self) -> tuple[int, int]:
        """How many new rows with a response are covered, and how many have one."""
        if not self.has_new:
            return 0, 0
        try:
            y = self.fitted.design.response(self.frame)[self.cases.complete]
        except ConformalError:
            # New rows need no response.
            return 0, 0
        return int(self.bounds.covers(y).sum()), int(np.count_nonzero(~np.isnan(y)))

    def facts(self, outcomes: dict[str, Any]) -> dict[str, Any]:
        """All else that the summary and the plot show, as plain values."""
        fitted, reference, variables = self.fitted, self.reference, self.variables
        theirs = reference.calibration
        forecast = theirs.forecast(self.theirs.rows, Rule())
        beyond = np.nan
        if outcomes["covariates"].failed:
            old, new = np.split(variables.values, [len(self.old)])
            beyond = share_beyond_overlap(old, new, len(old) // 2, float(self.alpha) / 2)
        noiseless, named = self.noiseless, {*fitted.reader.predictors, *reference.variables}
        shifts = noiseless.y[noiseless.scored] - noiseless.held.fit
        return {
            "level": float(1 - self.alpha),
            "reference": reference.name,
            "reference_given": reference.given,
            "has_new": self.has_new,
            "verdict": checks.verdict(outcomes, fitted.family.discrete, reference.given),
            "variables": [str(name) for name in variables.names],
            "unnamed": []
            if reference.function
            else [str(n) for n in variables.names if n not in named],
            "moved": [
                [str(variables.names[i]) for i in own] for own in outcomes["covariates"].moved
            ],
            "width": self._mean_width(self.bounds),
            "reference_width": self._mean_width(forecast.interval(self.alpha, None)),
            "observed": self._observed_coverage(),
            "left_out": (int((~reference.kept).sum()), int((~self.cases.complete).sum())),
            "beyond_overlap": beyond,
            "noise": float(np.std(reference.y - self.old_truth.mean)),
            "shifts": shifts[:: len(shifts) // _PLOTTED_SHIFTS + 1].copy(),
        }
