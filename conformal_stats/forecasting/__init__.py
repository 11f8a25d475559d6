"""Rows in order of time: forecasts, their backtests, and a monitor of arriving rows."""

from conformal_stats.forecasting import role
