"""Formula in, exact conformal predictive distributions out.

Start with `conformal`. Examples assume ``import conformal_stats as cs``, with numpy as ``np``
and pandas as ``pd``.
"""

from conformal_stats import designs
from conformal_stats.comparison import compare
from conformal_stats.display.summary import Summary
from conformal_stats.effects import TreatmentEffects, treatment_effects
from conformal_stats.errors import ConformalError, ConformalWarning
from conformal_stats.fitting import conformal
from conformal_stats.results.distribution import PredictiveDistribution
from conformal_stats.results.fit import ConformalFit
from conformal_stats.results.homeostasis import Homeostasis
from conformal_stats.results.overlays import plot_curves, plot_intervals
from conformal_stats.results.shifted import ShiftedFit
from conformal_stats.results.tables import PlottedTable
from conformal_stats.study import CoverageStudy, coverage_study

__all__ = [
    "ConformalError",
    "ConformalFit",
    "ConformalWarning",
    "CoverageStudy",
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
    "treatment_effects",
]
