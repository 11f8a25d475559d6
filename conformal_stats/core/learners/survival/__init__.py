"""Regression for censored times: accelerated failure times, and Cox's proportional hazards."""
