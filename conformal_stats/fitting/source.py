"""Where predictions come from: a fit as it is, or one that has been recalibrated."""

import pandas as pd

from conformal_stats.arrays import thinned
from conformal_stats.core.distribution.numbers import Distribution
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.reading.cases import Cases
from conformal_stats.storage import ANSWERED_ROWS, Answers, Stored


class Source:
    """Reads new rows, and gives their distributions. This one does so as the fit itself does."""

    # The rows to predict where the user gives none.
    default_frame: pd.DataFrame | None = None
    # Whether, without rows, it can speak of the fit's own calibration rows.
    has_held_out = True
    # Whether a row's answer rests on other new rows, so that a table must be read whole.
    links_rows = False

    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted

    def read(self, frame: pd.DataFrame, unseen: str = "error") -> Cases:
        return self.fitted.read(frame, unseen)

    def distribution(self, cases: Cases) -> Distribution:
        return self.fitted.distribution(cases.rows)

    def answers(self) -> Answers:
        """What a pickle holds, to check that loading gives the same."""
        fitted = self.fitted
        rows = fitted.cases.rows.take(thinned(len(fitted.y), ANSWERED_ROWS))
        return fitted.answers(rows if fitted.rule.has_distribution else None)

    def require_distribution(self, asked: str) -> None:
        self.fitted.rule.require_distribution(asked)


class HasSource(Stored):
    """A result that predicts. It shows users nothing of its source, which `source_of` gives."""

    _source: Source

    @property
    def _fitted(self) -> Fitted:
        return self._source.fitted

    def _answers(self) -> Answers:
        return self._source.answers()


def source_of(result: HasSource) -> Source:
    return result._source
