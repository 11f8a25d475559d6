"""The arithmetic of time: forecasts, adaptive levels, and a running test."""

from conformal_stats.core.sequential import adaptive, method, rule
