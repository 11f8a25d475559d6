"""Where a fit's intervals miss: its audit, its diagnostic, and tables of held-out coverage."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats
from conformal_stats.core.distribution import Bounds, Observed
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.scores.labels import held_out_chances
from conformal_stats.data.frames import as_frame
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.fitting.fitted import FittedCall, once_per_fit
from conformal_stats.fitting.source import HasSource
from conformal_stats.homeostasis.result import Homeostasis, diagnose
from conformal_stats.prediction.audit import Audit, Judged, Line, survey_weights
from conformal_stats.prediction.dependence import Number
from conformal_stats.prediction.evaluation import GroupCodes, GroupMeans, clusters_in
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.reading.reader import repeats


class Checks(HasSource):
    """Where a fit's intervals miss, and where they are about to."""

    @public
    def audit(self, level: float = 0.95, *, along: Any = None, newdata: Any = None) -> PlottedTable:
        """Find where the intervals miss: test the scores along each predictor and the fit.

        Coverage holds on average, and may yet fail for some kinds of row. Each variable gets a
        score test of whether the centre or the spread of the scores moves along it.

        Parameters
        ----------
        level : float, default 0.95
        along : str or list of str, optional
            Further columns, such as those that the formula omits.
        newdata : DataFrame, optional
            Rows with responses, to judge in place of the held-out ones.

        Returns
        -------
        DataFrame
            A line for each variable, the worst first, with a ``plot()``. `pvalue` holds for all
            lines at once. `where` is the fifth or the level that is covered least, with its `n`,
            `coverage` and 95% limits. `uneven` says that the test rejects at 5% and that this part
            is plainly short. `moves` says whether the scores' centre or spread is the cause.

        References
        ----------
        Holm (1979), "A simple sequentially rejective multiple test procedure", Scandinavian
        Journal of Statistics 6.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> fit.audit(along="w")["uneven"].to_dict()
        {'w': True, 'z': False, 'fitted value': False}
        """
        fitted = self._fitted
        alpha = miscoverage(level)
        names = list(along) if pd.api.types.is_list_like(along) else [along] * (along is not None)
        if any(name in fitted.design.response_columns for name in names):
            raise ConformalError(
                f"`along` has the response {fitted.response!r}, whose extremes are missed most "
                "under any model. Use columns that are known before the response is."
            )
        if newdata is None:
            fitted.scope.check_columns(names)
            judged = Judged.held_out(fitted)
            bounds = warned_bounds(fitted, fitted.distribution(None), fitted.scored, alpha)
        else:
            judged, bounds = _judge_new_rows(fitted, as_frame(newdata, "newdata"), alpha)
        table = pd.DataFrame(Audit(judged, bounds, alpha).lines(names), columns=Line._fields)
        return PlottedTable.of("audit", table.set_index("variable"), level)

    @public
    def homeostasis(
        self, newdata: Any = None, reference: Any = None, level: float = 0.95
    ) -> Homeostasis:
        """Foresee how the intervals will cover new rows, and explain that by bias and shift.

        Parameters
        ----------
        newdata : DataFrame, optional
            Predictors of the new rows; responses are not needed. By default, the fitted rows.
        reference : str or callable, optional
            What stands for the true mean: a formula, fitted on all rows with the fit's family,
            or a function from a DataFrame to means. ``"y ~ ."`` takes all columns, and
            ``". ~ . + x"`` adds to the fit's terms. If it is given, the expected coverage
            rests on it, and not on the record of the held-out rows' misses. By default it is the
            fit's formula, with curves and with any shared column that the scores depend on.
        level : float, default 0.95

        Returns
        -------
        Homeostasis

        References
        ----------
        Xie and Zheng (2022), "Homeostasis phenomenon in conformal prediction and predictive
        distribution functions", International Journal of Approximate Reasoning 141.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z", cs.designs.linear.draw(500, seed=1))
        >>> new = cs.designs.linear.draw(300, seed=2, shifted=True)
        >>> fit.homeostasis(new, reference="y ~ z + w").verdict
        'unprotected'
        >>> fit.homeostasis(new).expected_coverage < 0.9
        True
        """
        frame = None if newdata is None else self._fitted.written_out(as_frame(newdata, "newdata"))
        return diagnose(self._fitted, frame, reference, miscoverage(level))


def _judge_new_rows(
    fitted: FittedCall, frame: pd.DataFrame, alpha: Fraction
) -> tuple[Judged, Bounds]:
    """The labelled rows of a table, and their intervals."""
    frame = fitted.written_out(frame)
    cases, y = fitted.reader.read_labelled(frame, fitted.read(frame))
    if repeats(cases, y, fitted.cases, fitted.y):
        warn(
            "These are rows that the fit has seen, so the figures flatter it. Give new rows, or "
            "none: audit() then judges each fitted row by a model that did not see it."
        )
    rows = cases.rows
    positions = np.flatnonzero(cases.complete)
    judged = Judged(
        fitted=fitted,
        frame=frame,
        positions=positions,
        rows=rows,
        y=y,
        scores=fitted.calibration.model.locate(rows).score(y, fitted.score.draws(rows, y)),
        clusters=clusters_in(frame, fitted.call.cluster, positions),
        weights=survey_weights(rows),
        is_new=True,
    )
    return judged, warned_bounds(fitted, fitted.distribution(rows), cases, alpha)


def worst_line(fitted: FittedCall, bounds: Bounds, alpha: Fraction) -> Line | None:
    """The worst line of the audit, given the held-out `bounds`. None if it has no lines."""
    return Audit(Judged.held_out(fitted), bounds, alpha).worst_line()


# --------------------------------------------------------------------------------------------------
# Held-out coverage along the fit, which the summary tabulates and `plot_scores` draws.

_MOST_LABELS = 6


def fitted_values(fitted: FittedCall) -> Floats:
    """A prediction for each calibration row that says nothing of that row's own error."""
    # A GLM's held-out mean falls as its own response rises, and an estimator's fitted one follows
    # it. Either would sort the rows by their errors.
    if fitted.is_linear or fitted.family.is_censored:
        return fitted.calibration.model.locate(fitted.scored.rows).fit
    return fitted.calibration.held.fit


def along_the_fit(fitted: FittedCall, values: Floats, most_bins: int = 5) -> GroupCodes:
    """Group the calibration rows by the size of their fitted value, or by their fitted label."""
    if fitted.family.fit_is_label:
        return GroupCodes(
            values.astype(np.intp), pd.Index(fitted.design.labels, name="fitted label")
        )
    return by_size(values, "fitted value", most_bins)


def by_size(values: Floats, name: str, most_bins: int = 5) -> GroupCodes:
    variable = Number.rounded(name, values)
    bins = variable.parts(most_bins)
    is_used = np.bincount(bins) > 0
    names = [variable.describe(bins == each) for each in np.flatnonzero(is_used)]
    return GroupCodes((np.cumsum(is_used) - 1)[bins], pd.Index(names, name=name))


@once_per_fit
def _observed(fitted: FittedCall) -> Observed:
    return fitted.distribution(None).observed(fitted.scored.rows, fitted.scored_y)


def coverage_table(
    fitted: FittedCall, bounds: Bounds, groups: GroupCodes | None, **others: Floats
) -> pd.DataFrame:
    """The coverage and mean width of the calibration rows' own held-out intervals."""
    observed = _observed(fitted)
    y = observed.y
    bounds = observed.judged(bounds)
    averages = GroupMeans(len(y), fitted.scored.rows.clusters, groups, observed.weights)
    return averages.table(averages.columns(bounds.covers(y), width=bounds.widths, **others))


def calibration_of_labels(fitted: FittedCall, most_bins: int) -> dict[Any, pd.DataFrame]:
    """For the commonest labels: how often rows have one, in bins of its held-out probability."""
    labels = fitted.design.labels
    if labels is None:
        return {}
    y = fitted.scored_y
    chances = held_out_chances(fitted.calibration)
    commonest = np.argsort(-np.bincount(y.astype(np.intp)), kind="stable")[:_MOST_LABELS]
    tables = {}
    for code in [1] if len(labels) == 2 else np.sort(commonest):
        bins = by_size(chances[:, code], "probability", most_bins)
        averages = GroupMeans(len(y), fitted.scored.rows.clusters, bins, _observed(fitted).weights)
        tables[labels[code]] = averages.table(averages.columns(y == code, chance=chances[:, code]))
    return tables
