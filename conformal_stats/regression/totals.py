"""The sum of the responses of many new rows."""

from collections.abc import Hashable
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.ranks import miscoverage
from conformal_stats.core.rows import Rows
from conformal_stats.data.columns import read_labels
from conformal_stats.data.frames import as_frame, name_rows
from conformal_stats.errors import ConformalError, public, warn
from conformal_stats.fitting.fitted import FittedCall
from conformal_stats.fitting.source import HasSource
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.totals import Totals
from conformal_stats.prediction.units import Units
from conformal_stats.reading.call import resolve_seed
from conformal_stats.reading.reader import Cases
from conformal_stats.reading.roles import check_column_name


class CanTotal(HasSource):
    _why_totals_are_unbounded = (
        "too few fitted rows or groups are like theirs to show their error. Add rows, or leave "
        "out `by`"
    )

    @public
    def total(
        self,
        newdata: Any,
        by: Hashable | None = None,
        level: float = 0.95,
        *,
        back_transform: bool = False,
        seed: Any = 0,
    ) -> pd.DataFrame:
        """Predict the sum of the new rows' responses, with an interval.

        It allows for the fit's own error and bias, which all rows share. It has no finite-sample
        guarantee: it is right in large samples, whatever the model, if the new rows are drawn like
        the fitted ones. With `time`, it rests on the past errors of the same total.

        Parameters
        ----------
        newdata : DataFrame
            Complete rows. Under `cluster` they need that column, and are from new clusters.
        by : str, optional
            A column of the rows, for a total of each group. If the fitted data have it too, each
            group's total rests on its own fitted rows.
        level : float, default 0.95
        back_transform : bool, default False
            Add up in the units of the response's column.
        seed : int or Generator, default 0
            For the simulation that gives the limits.

        Returns
        -------
        DataFrame
            `n`, `fit`, `lower` and `upper`. A single row gets its conformal interval.

        Examples
        --------
        >>> fit = cs.conformal("y ~ z + w", cs.designs.linear.draw(500, seed=1))
        >>> fit.total(cs.designs.linear.draw(100, seed=2), level=0.9).round()
               n    fit  lower  upper
        all  100 -105.0 -124.0  -86.0
        """
        fitted = self._fitted
        alpha = miscoverage(level)
        units = Units.of(fitted, back_transform)
        frame = fitted.written_out(as_frame(newdata, "newdata"))
        groups, names = _groups(frame, by)
        cases = self._source.read(frame)
        is_lacking = ~cases.complete | (groups < 0)
        if is_lacking.any():
            raise ConformalError(
                f"Values are missing in {name_rows(frame.index, is_lacking)}, which the total "
                "would lack. Fill them in, or leave those rows out."
            )
        seed = resolve_seed(seed)
        lines = self._total_lines(frame, cases, groups, by, alpha, units, seed)
        lines = _possible(lines, fitted, cases.rows, groups, units)

        sizes = np.bincount(groups)
        is_alone = sizes[groups] == 1
        if is_alone.any():
            alone = cases.keeping(is_alone)
            bounds = warned_bounds(fitted, self._source.distribution(alone), alone, alpha)
            lines[groups[is_alone], 1:] = np.transpose(units.ends(bounds.lower, bounds.upper))
        table = pd.DataFrame(lines, names, ["fit", "lower", "upper"])
        table.insert(0, "n", sizes)
        if unbounded := int(np.sum(np.isinf(table["upper"]) & (sizes > 1))):
            reason = self._why_totals_are_unbounded
            warn(f"{unbounded:,} of {len(table):,} totals are unbounded, since {reason}.")
        return table

    def _total_lines(
        self,
        frame: pd.DataFrame,
        cases: Cases,
        groups: Ints,
        by: Hashable | None,
        alpha: Fraction,
        units: Units,
        seed: int,
    ) -> Floats:
        """A line for each group: its total, and the two limits."""
        return Totals(self._fitted, units).of_groups(frame, cases.rows, groups, by, alpha, seed)


def _groups(frame: pd.DataFrame, by: Hashable | None) -> tuple[Ints, pd.Index]:
    check_column_name("by", by)
    if len(frame) == 0:
        raise ConformalError("`newdata` has no rows to add up.")
    if by is None:
        return np.zeros(len(frame), dtype=np.intp), pd.Index(["all"])
    labels = read_labels(frame, by)
    return labels.codes.astype(np.intp), labels.categories.rename(by)


def _possible(lines: Floats, fitted: FittedCall, rows: Rows, groups: Ints, units: Units) -> Floats:
    """Keep each total within what its rows can add up to, and a count's limits whole."""
    support = fitted.calibration.support(rows)
    ends = units.ends(
        *(np.broadcast_to(end, len(rows)) for end in (support.lowest, support.highest))
    )
    lowest, highest = (np.bincount(groups, end)[:, None] for end in ends)
    if support.discrete:
        lines[:, 1:] = np.round(lines[:, 1:]) + 0.0
    return np.clip(lines, lowest, highest)
