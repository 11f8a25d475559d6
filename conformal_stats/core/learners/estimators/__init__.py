"""Estimators in scikit-learn's style, as learners."""
