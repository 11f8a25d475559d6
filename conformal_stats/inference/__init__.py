"""Coefficients, their tests, what each term is worth, and the bridge to statsmodels."""
