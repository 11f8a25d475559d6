"""Summary tables and plots. The only importer of matplotlib, and lazily."""

from conformal_stats.display import bands, checks, fits, forecasts, shifts
