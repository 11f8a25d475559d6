"""Formula in, exact conformal predictive distributions out.

Start with `conformal`. Examples assume ``import conformal_stats as cs``, with numpy as ``np``
and pandas as ``pd``.
"""

from conformal_stats import designs
from conformal_stats.display.canvas import PlottedTable
from conformal_stats.display.summary import Summary
from conformal_stats.effects.result import TreatmentEffects, treatment_effects
from conformal_stats.entry import conformal
from conformal_stats.errors import ConformalError, ConformalWarning
from conformal_stats.forecasting.fit import ForecastFit
from conformal_stats.homeostasis.result import Homeostasis
from conformal_stats.prediction.distribution import (
    PredictiveDistribution,
    plot_curves,
    plot_intervals,
)
from conformal_stats.regression.comparison import compare, table
from conformal_stats.regression.fit import ConformalFit
from conformal_stats.shift.result import ShiftedFit
from conformal_stats.study import CoverageStudy, coverage_study

__all__ = [
    "ConformalError",
    "ConformalFit",
    "ConformalWarning",
    "CoverageStudy",
    "ForecastFit",
    "Homeostasis",
    "PlottedTable",
    "PredictiveDistribution",
    "ShiftedFit",
    "Summary",
    "TreatmentEffects",
    "compare",
    "conformal",
    "coverage_study",
    "designs",
    "plot_curves",
    "plot_intervals",
    "table",
    "treatment_effects",
]


def __getattr__(name: str) -> str:
    # Reading the metadata would slow every import, so it waits until it is asked for.
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib.metadata import version

    return version(__name__)
