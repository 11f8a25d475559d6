"""Rows in order of time: their forecasts and backtests."""

from conformal_stats.forecasting import calibration, rules, series
