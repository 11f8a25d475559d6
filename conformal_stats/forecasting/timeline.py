"""A fit with `time`, as its backtests, fans and summary see it."""

from dataclasses import dataclass

import pandas as pd

from conformal_stats.arrays import Ints
from conformal_stats.core.sequential.errors import Origins
from conformal_stats.core.sequential.rule import RollingRule
from conformal_stats.data.times_before import Clock, read_times
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.forecasting.role import Time


@dataclass(frozen=True, eq=False)
class Timeline:
    """A fit with `time`, with its clock and its rule."""

    fitted: Fitted
    clock: Clock
    rule: RollingRule

    @classmethod
    def find(cls, fitted: Fitted) -> "Timeline | None":
        """The fit's timeline, if it has `time`."""
        role = fitted.reader.roles.get(Time.name)
        if not isinstance(role, Time) or not isinstance(fitted.rule, RollingRule):
            return None
        assert role.clock is not None
        return cls(fitted, role.clock, fitted.rule)

    @classmethod
    def of(cls, fitted: Fitted, asked: str) -> "Timeline":
        """The fit's timeline, without which what was `asked` is an error."""
        timeline = cls.find(fitted)
        if timeline is None:
            raise ConformalError(
                f"{asked} needs a fit with `time`. Name the column that puts the rows in order, "
                'as in fit.update(time="date").'
            )
        return timeline

    @property
    def times(self) -> pd.Index:
        """The time of each complete row."""
        times = read_times(self.fitted.frame, self.clock.name)
        return times[self.fitted.cases.complete].rename(self.clock.name)

    @property
    def origins(self) -> Origins:
        """The past times from which forecasts were made."""
        return self.rule.calibration.origins

    @property
    def order(self) -> Ints:
        """The positions of the complete rows, in order of time."""
        return self.rule.calibration.order
