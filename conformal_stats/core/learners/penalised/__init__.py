"""Smooths, random effects and ridge: a GLM with quadratic penalties."""
