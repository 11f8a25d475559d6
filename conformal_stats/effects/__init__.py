"""Counterfactual outcomes and treatment effects."""
