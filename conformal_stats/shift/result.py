"""A fit that stays valid when the population shifts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.core.coverage import widths
from conformal_stats.core.ranks import miscoverage, rows_needed
from conformal_stats.core.rules.robust import Ball, RobustForecast, bisect
from conformal_stats.core.scores.model import MAIN
from conformal_stats.data.frames import as_frame
from conformal_stats.display.diagnostics import draw_weights
from conformal_stats.display.summary import Summary, percent
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.model.call import resolve_seed
from conformal_stats.model.features import own_choice
from conformal_stats.model.fitted import Fitted
from conformal_stats.model.reader import Cases
from conformal_stats.prediction.intervals import check_interval
from conformal_stats.prediction.predictor import Predictor
from conformal_stats.prediction.tables import PlottedTable
from conformal_stats.shift import summary as shift_summary
from conformal_stats.shift.reweighting import Reweighting
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

_RADII = (0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1)


def shift(
    fitted: Fitted, target: Any, ratio: Any, rho: float, divergence: Any, debias: Any, seed: Any
) -> "ShiftedFit":
    fitted.call.refuse_cqr("`under_shift`")
    if fitted.method != "split" or fitted.call.by is not None:
        changes = ['method="split", seed=1'] * (fitted.method != "split")
        changes += ["by=None"] * (fitted.call.by is not None)
        raise ConformalError(
            "under_shift needs a split fit without `by`. "
            f"Use fit.update({', '.join(changes)}).under_shift(...)."
        )
    if not isinstance(debias, bool | str):
        raise ConformalError(f"debias={debias!r} is not valid. Give True, or a one-sided formula.")
    ball, ratio = Ball.of(divergence, rho), own_choice(ratio, "ratio")
    frame = None if target is None else as_frame(target, "target").copy()
    seed = resolve_seed(fitted.call.seed if seed is None else seed)
    scope = fitted.scope_for(ratio, debias)
    result = ShiftedFit(
        Reweighting(fitted, frame, ratio, debias, seed, scope, {}), ball, divergence
    )
    for message in result._balance.cautions:
        warn(message)
    return result


class ShiftedFit(Predictor, kind="shifted fit"):
    """A split fit, recalibrated for a target population. Made by `fit.under_shift`.

    Weights answer for a shift in the predictors, and an inflated level for one in the response.

    Examples
    --------
    >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
    >>> fit.under_shift(ratio=lambda rows: np.exp(rows["z"] / 2), rho=0.01)
    <ShiftedFit y ~ z: WRCP, rho 0.01, effective size 222>
    """

    def __init__(self, weights: Reweighting, ball: Ball, divergence: Any) -> None:
        self._weights, self._fitted = weights, weights.fitted
        self._ball, self._divergence = ball, divergence

    @property
    def _name(self) -> str:
        weighted = self._weights.known or self._weights.estimated
        debiased = "D-" if self._weights.debias else ""
        return f"{debiased}{'W' * weighted}{'R' * (self._ball.rho > 0)}CP"

    def __repr__(self) -> str:
        facts = f"{self._name}, rho {self._ball.rho:g}, effective size {self.effective_size:,.0f}"
        return f"<ShiftedFit {self._fitted.formula}: {facts}>"

    def _default_frame(self) -> pd.DataFrame:
        target = self._weights.target
        return super()._default_frame() if target is None else target

    def _read(self, frame: pd.DataFrame) -> Cases:
        own = self._weights.target_cases if frame is self._weights.target else None
        return self._weights.read(frame) if own is None else own

    def _forecast(self, cases: Cases) -> RobustForecast:
        atoms, support = self._weights.atoms(cases), self._fitted.calibration.support
        return RobustForecast(atoms, support, self._fitted.family.is_binomial, self._ball)

    @property
    def _has_distribution(self) -> bool:
        return not self._weights.debias

    @cached_property
    def _balance(self) -> shift_summary.Balance:
        return shift_summary.Balance(self._weights)

    @property
    def effective_size(self) -> float:
        """How many equally weighted calibration rows these are worth: (Σw)²/Σw²."""
        return self._weights.pools[MAIN].effective_size

    @property
    def covariate_divergence(self) -> float:
        """The estimated KL divergence of the target's predictors from the source's.

        It is the out-of-fold mean of log w over the target, and at least 0. Without a target,
        it is the mean of w log w over the calibration rows.
        """
        target = self._weights.target_cases
        ratios = self._weights.relative(target)
        logs = np.log(np.maximum(ratios, 1e-300))
        return max(float(np.mean(logs * ratios if target is None else logs)), 0.0)

    def inflated_level(self, level: float = 0.95) -> float:
        """The level at which to build an interval, so that `level` survives a shift of `rho`.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        float

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> round(fit.under_shift(rho=0.03, divergence="tv").inflated_level(0.9), 6)
        0.93
        """
        return float(1 - self._ball.working_alpha(miscoverage(level)))

    @public
    def summary(self, level: float = 0.95) -> Summary:
        """Report the method, its guarantee, the weights and the balance that they achieve.

        Parameters
        ----------
        level : float, default 0.95

        Returns
        -------
        Summary
            With the table `balance`, if there is a target.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> target = pd.DataFrame({"z": np.random.default_rng(2).normal(0.3, 0.7, 300)})
        >>> fit.under_shift(target).summary().balance.round(2).T
                          z
        target_mean    0.26
        source_mean   -0.05
        weighted_mean  0.21
        target_sd      0.71
        source_sd      0.66
        weighted_sd    0.69
        """
        for message in self._balance.cautions:
            warn(message)
        return shift_summary.summarise(self, miscoverage(level))

    def plot(self, ax: Any = None) -> Any:
        """Draw the ratios in the source and the target, and how far a few rows hold the weight.

        Parameters
        ----------
        ax : pair of Axes, optional

        Returns
        -------
        array of two Axes

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1), method="split", seed=1)
        >>> fit.under_shift(ratio=lambda rows: np.exp(rows["z"])).plot()[0].get_title()
        'Overlap'
        """
        weights, target = self._weights, self._weights.target_cases
        ratios = weights.relative(target) if target is not None and len(target.rows) else None
        return draw_weights(weights.relative(), ratios, self.effective_size, ax)

    @public
    def sensitivity(
        self,
        newdata: Any = None,
        rho: Sequence[float] | None = None,
        level: float = 0.95,
        interval: str | None = None,
    ) -> PlottedTable:
        """Show what each radius costs.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default, the target.
        rho : sequence of float, optional
            By default, ten radii from 0 to 0.1.
        level : float, default 0.95
        interval : str, optional
            As in `predict`, but one kind serves all radii.

        Returns
        -------
        PlottedTable
            By `rho`: the `inflated_level`, the median `width`, and the share `unbounded`.

        Examples
        --------
        >>> data = cs.designs.linear.draw(500, seed=1)
        >>> shifted = cs.conformal("y ~ z", data, method="split", seed=1).under_shift()
        >>> shifted.sensitivity(data, rho=[0, 0.01, 0.2], level=0.9).round(2)
              inflated_level  width  unbounded
        rho
        0.00            0.90   5.76        0.0
        0.01            0.94   6.88        0.0
        0.20            0.99    inf        1.0
        """
        alpha, (cases, forecast) = miscoverage(level), self._subjects(newdata)
        if len(cases.rows) == 0:
            raise ConformalError("`newdata` has no complete rows. Give at least one.")
        lines, kind = {}, check_interval(self._fitted.reader, interval) or forecast.usual_kind
        for radius in _RADII if rho is None else np.atleast_1d(rho).tolist():
            working = Ball.of(self._divergence, radius).working_alpha(alpha)
            bounds = forecast.interval_at(working, kind)
            width = np.median(widths(bounds.lower, bounds.upper, self._fitted.family.discrete))
            lines[float(radius)] = float(1 - working), width, bounds.unbounded.mean()
        columns = ["inflated_level", "width", "unbounded"]
        table = pd.DataFrame.from_dict(lines, "index", columns=columns).rename_axis("rho")
        return PlottedTable.at_level(table, level)

    @public
    def required_rho(
        self, labelled: Any, level: float = 0.95, interval: str | None = None
    ) -> float:
        """Find the least radius whose sets cover enough of some labelled target rows.

        It is the radius needed at this level, and no bound on the true divergence.

        Parameters
        ----------
        labelled : DataFrame
            N rows from the target, with responses.
        level : float, default 0.95
            The sets must cover ⌈level · (N + 1)⌉ of them.
        interval : str, optional
            As in `predict`.

        Returns
        -------
        float
            0 if the sets cover without one.

        Examples
        --------
        >>> design = cs.designs.linear
        >>> fit = cs.conformal("y ~ z + w", design.draw(2000, seed=1), method="split", seed=1)
        >>> drifted = design.draw(500, seed=2).eval("y = y + 0.7")
        >>> round(fit.under_shift().required_rho(drifted, level=0.9), 3)
        0.021
        """
        alpha, reader = miscoverage(level), self._fitted.reader
        frame, kind = as_frame(labelled, "labelled"), check_interval(reader, interval)
        cases, y = reader.read_labelled(frame, self._read(frame))
        needed = math.ceil((1 - alpha) * (len(y) + 1))
        if needed > len(y):
            raise ConformalError(
                f"Level {percent(level)} needs {rows_needed(alpha):,} labelled rows, and "
                f"`labelled` has {len(y):,}. Add rows, or lower the level."
            )
        forecast = self._forecast(cases)

        def covers(working: Fraction | float) -> bool:
            return bool(forecast.interval_at(working, kind).covers(y).sum() >= needed)

        rho = 0.0
        if not covers(alpha):
            working = bisect(lambda a: np.asarray(covers(float(a))), 0.0, float(alpha), 36)[0]
            rho = float(self._ball.distance(float(alpha), working * (1 - 1e-8)))
        final = replace(self._ball, rho=rho).working_alpha(alpha)
        if (unbounded := forecast.interval_at(final, kind).unbounded).any():
            warn(
                f"At rho={rho:.4g}, {percent(unbounded.mean(), 3)} of these sets are unbounded, so "
                "they cover by saying nothing. More calibration rows, or a refit, would help."
            )
        return rho

    def _state(self) -> dict[str, Any]:
        weights, target = self._weights, self._weights.target
        ratio, scores = weights.ratio_features, weights.score_features
        also = (*ratio.columns, *scores.columns)
        # A function may read any column.
        if target is not None and not weights.known:
            target = target[
                [name for name in target if name in (*self._fitted.reader.columns, *also)]
            ]
        return {
            "fit": self._fitted.state(also),
            "target": None if target is None else pack_frame(target),
            "ratio": ratio.stored(weights.ratio),
            "debias": scores.stored(weights.debias),
            "constants": pack_constants(ratio.constants | scores.constants),
            "rho": self._ball.rho,
            "divergence": self._divergence,
            "seed": weights.seed,
            "drawn": weights.drawn,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "ShiftedFit":
        weights = Reweighting(
            Fitted.from_state(state["fit"]),
            None if state["target"] is None else unpack_frame(state["target"]),
            state["ratio"],
            state["debias"],
            state["seed"],
            unpack_constants(state["constants"]),
            state["drawn"],
        )
        return cls(weights, Ball.of(state["divergence"], state["rho"]), state["divergence"])
