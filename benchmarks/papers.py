"""The papers' simulations at full size, and how well the homeostasis diagnostic foresees them."""

import time

import numpy as np
import pandas as pd

import conformal_stats as cs
from benchmarks.measure import header, row
from conformal_stats.designs import FORMULAS, RobustShift, linear, poisson

DESIGNS = {"gaussian": linear, "poisson": poisson}
COLUMNS = [f"`{formula}`" for formula in FORMULAS]


def tables():
    yield header("Xie and Zheng: coverage (width)", *COLUMNS)
    start = time.perf_counter()
    for family, method in (("gaussian", "split"), ("gaussian", "jackknife+"), ("poisson", "split")):
        arguments = {"family": family, "method": method, "score": "residual"}
        models = {formula: {"formula": formula, **arguments} for formula in FORMULAS}
        cells = cs.coverage_study(DESIGNS[family], models, seed=1).summary().coverage
        for scenario, line in cells.iterrows():
            yield row(f"{family}, {method}, {scenario}", *line)
    yield f"\nThose 24 cells took {time.perf_counter() - start:.0f} s on one worker.\n"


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
        fit, new = cs.conformal("y ~ x", draw(500, 0, 2)), draw(5000, 1.5, 3)
        gaps.append(fit.homeostasis(new).expected_coverage - fit.evaluate(new)["coverage"].item())
    gap = np.abs(gaps).mean()
    yield f"\nWith a spread of 0.3 + x, fitted on (0, 2) and used on (1.5, 3): {gap:.3f}.\n"


def _diagnose(design, family, formula, shifted, rng):
    truth = "right model" if (family, formula) == ("gaussian", FORMULAS[0]) else "unprotected"
    gaps, right = [], 0
    for _ in range(50):
        data, new = design.draw(500, rng), design.draw(600, rng, shifted)
        fit = cs.conformal(formula, data, family, method="split", score="residual", seed=rng)
        result, table, law = fit.homeostasis(new, FORMULAS[0]), fit.predict(new), design.oracle(new)
        real = law.cdf(table["upper"]) - law.cdf(table["lower"] - 1e-6)
        gaps.append(abs(result.expected_coverage - real.mean()))
        right += result.verdict == (truth if shifted else "no shift detected")
    return f"{np.mean(gaps):.3f} ({right})"


def robust_shift():
    yield header("Ai and Ren: coverage (median width)", "CP", "WCP", "RCP", "WRCP", "D-WRCP")
    rng = np.random.default_rng(1)
    for eta in (0.1, 0.5, 0.8):
        design, results = RobustShift(eta=eta), []
        for _ in range(100):
            fit = cs.conformal("y ~ .", design.draw(2000, rng), method="split", seed=rng)
            new = design.draw(1000, rng, shifted=True)
            target = new.drop(columns="y")
            methods = (
                fit,
                fit.under_shift(target),
                fit.under_shift(rho=0.01 + eta**2),
                fit.under_shift(target, rho=0.01),
                fit.under_shift(target, rho=0.01, debias=True),
            )
            sets = [method.predict(target, 0.9, "symmetric") for method in methods]
            results.append(
                [
                    (new["y"].between(s.lower, s.upper).mean(), (s.upper - s.lower).median())
                    for s in sets
                ]
            )
        coverage, width = np.mean(results, axis=0)[:, 0], np.median(results, axis=0)[:, 1]
        yield row(
            f"η = {eta}", *(f"{c:.3f} ({w:.2f})" for c, w in zip(coverage, width, strict=True))
        )


def report(only):
    for part in (tables, diagnostic, robust_shift):
        if only in part.__name__:
            yield from part()
