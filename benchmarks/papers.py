"""The papers' simulations at full size, and how well the homeostasis diagnostic foresees them."""

import numpy as np
import pandas as pd

import conformal_stats as cs
from benchmarks.measure import header, row
from conformal_stats.designs import FORMULAS, RobustShift, linear, poisson

DESIGNS = {"gaussian": linear, "poisson": poisson}
COLUMNS = [f"`{formula}`" for formula in FORMULAS]


def tables():
    yield header("Xie and Zheng: coverage (width)", *COLUMNS)
    for family, method in (("gaussian", "split"), ("gaussian", "jackknife+"), ("poisson", "split")):
        arguments = {"family": family, "method": method, "score": "residual"}
        models = {formula: {"formula": formula, **arguments} for formula in FORMULAS}
        cells = cs.coverage_study(DESIGNS[family], models, seed=1).summary().coverage
        for scenario, line in cells.iterrows():
            yield row(f"{family}, {method}, {scenario}", *line)
    models = {formula: {"formula": formula, "family": "poisson"} for formula in FORMULAS}
    cells = cs.coverage_study(poisson, models, seed=1).summary().coverage
    for scenario, line in cells.iterrows():
        yield row(f"poisson, our defaults, {scenario}", *line)
    yield ""


def diagnostic():
    yield header("error of expected coverage (right verdicts of 50)", *COLUMNS)
    rng = np.random.default_rng(1)
    for family, design in DESIGNS.items():
        for shifted in (False, True):
            cells = [_diagnose(design, family, formula, shifted, rng) for formula in FORMULAS]
            yield row(f"{family}, split, {'shifted' if shifted else 'iid'}", *cells)

    def draw(n, low, high):
        x = rng.uniform(low, high, n)
        return pd.DataFrame({"x": x, "y": 1 + 2 * x + (0.3 + x) * rng.normal(size=n)})

    gaps = []
    for _ in range(50):
        fit = cs.conformal("y ~ x", draw(500, 0, 2))
        new = draw(5000, 1.5, 3)
        expected = fit.homeostasis(new, "y ~ x").expected_coverage
        gaps.append(expected - fit.evaluate(new)["coverage"].item())
    gap = np.abs(gaps).mean()
    yield f"\nWith a spread of 0.3 + x, fitted on (0, 2) and used on (1.5, 3): {gap:.3f}.\n"


def _diagnose(design, family, formula, shifted, rng):
    if not shifted:
        verdict = "no shift detected"
    elif family == "gaussian" and formula == FORMULAS[0]:
        verdict = "right model"
    else:
        verdict = "unprotected"
    gaps = []
    right = 0
    for _ in range(50):
        data = design.draw(500, rng)
        new = design.draw(600, rng, shifted).drop(columns="y")
        fit = cs.conformal(formula, data, family, method="split", score="residual", seed=rng)
        result = fit.homeostasis(new, FORMULAS[0])
        table = fit.predict(new)
        law = design.oracle(new)
        real = law.cdf(table["upper"]) - law.cdf(table["lower"] - 1e-6)
        gaps.append(abs(result.expected_coverage - real.mean()))
        right += result.verdict == verdict
    return f"{np.mean(gaps):.3f} ({right})"


def robust_shift():
    yield header("Ai and Ren: coverage (median width)", "CP", "WCP", "RCP", "WRCP", "D-WRCP")
    rng = np.random.default_rng(1)
    for eta in (0.1, 0.5, 0.8):
        design = RobustShift(eta=eta)
        runs = pd.concat([_shifted_run(design, rng) for _ in range(100)])
        methods = runs.groupby(level=0).agg({"coverage": "mean", "width": "median"})
        cells = [f"{each.coverage:.3f} ({each.width:.2f})" for each in methods.itertuples()]
        yield row(f"η = {eta}", *cells)


def _shifted_run(design, rng):
    """The coverage and median width of each method on one data set."""
    fit = cs.conformal("y ~ .", design.draw(2000, rng), method="split", seed=rng)
    new = design.draw(1000, rng, shifted=True)
    target = new.drop(columns="y")
    methods = (
        fit,
        fit.under_shift(target),
        fit.under_shift(rho=0.01 + design.eta**2),
        fit.under_shift(target, rho=0.01),
        fit.under_shift(target, rho=0.01, debias=True),
    )
    lines = []
    for method in methods:
        sets = method.predict(target, 0.9, "symmetric")
        covered = new["y"].between(sets["lower"], sets["upper"])
        widths = sets["upper"] - sets["lower"]
        lines.append({"coverage": covered.mean(), "width": widths.median()})
    return pd.DataFrame(lines)


def report(only):
    for part in (tables, diagnostic, robust_shift):
        if only in part.__name__:
            yield from part()
