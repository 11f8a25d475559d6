"""The record of misses, against the coverage that new rows really get."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import conformal_stats as cs
from conformal_stats.designs import linear
from conformal_stats.homeostasis.misses import BayesianRidge


def text(result):
    return " ".join(repr(result.summary()).split())


def draw(rng, rows, shift=0.0):
    """The spread of y grows with x, and w is a column for the formula to omit."""
    rng = np.random.default_rng(rng)
    data = pd.DataFrame({"x": rng.normal(shift, 1, rows), "w": rng.normal(shift, 1, rows)})
    data["y"] = data["x"] + data["w"] + np.exp(0.4 * data["x"]) * rng.normal(size=rows)
    data["count"] = rng.poisson(np.exp(0.5 * data["x"] + 0.5 * data["w"]))
    return data.assign(g=np.arange(rows) % 2, weight=rng.uniform(1, 3, rows))


def test_the_ridge_holds_out_each_row_exactly():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(40, 1))
    x -= x.mean()
    y = 0.5 * x[:, 0] + rng.normal(size=40)
    fit = BayesianRidge(x, 40, np.array([3.0])).fit(y)
    penalty = (y @ x / fit.slopes - x.T @ x).item()
    design = np.column_stack([np.ones(40), x])
    for row in range(40):
        others = np.arange(40) != row
        matrix = design[others].T @ design[others] + np.diag([0, penalty])
        refit = np.linalg.solve(matrix, y[others] @ design[others])
        assert fit.held_out[row] == pytest.approx(design[row] @ refit)


def test_the_papers_omitted_variable_needs_no_reference():
    rng = np.random.default_rng(2)
    gaps = []
    for _ in range(25):
        fit = cs.conformal("y ~ z", linear.draw(300, rng))
        new = linear.draw(400, rng, shifted=True)
        result = fit.homeostasis(new[["z", "w"]])
        gaps.append(abs(result.expected_coverage - fit.evaluate(new)["coverage"].item()))
    assert np.mean(gaps) < 0.1
    true_bias = fit.homeostasis(new, linear.mean).table["bias"]
    assert np.corrcoef(result.table["bias"], true_bias)[0, 1] > 0.9
    assert "A formula with 'w'" in text(result)


@pytest.mark.parametrize(
    ("response", "arguments"),
    [
        ("y", {}),
        ("y", {"score": "cqr", "method": "split"}),
        ("y", {"by": "g"}),
        ("y", {"by": "~ x"}),
        ("y", {"sampling": "weight"}),
        ("count", {"family": "poisson", "method": "split", "calibration": 0.85}),
    ],
)
def test_coverage_is_foreseen_and_its_limits_hold(response, arguments):
    rng = np.random.default_rng(3)
    columns = ["x", "w", "g", "weight"]
    gaps, losses, holds = [], [], 0
    for _ in range(10):
        fit = cs.conformal(f"{response} ~ x", draw(rng, 800), seed=rng, **arguments)
        new = draw(rng, 800, shift=1.0)
        result = fit.homeostasis(new[columns], level=0.9)
        observed = fit.evaluate(new, 0.9)["coverage"].item()
        gaps.append(abs(result.expected_coverage - observed))
        losses.append(0.9 - observed)
        lower, upper = result.expected_limits
        holds += lower <= observed <= upper
        assert upper - lower < 0.3
    assert np.mean(gaps) < 0.04 < np.mean(losses)
    assert holds >= 8
    loaded = pickle.loads(pickle.dumps(result))
    assert (text(loaded), loaded.expected_limits) == (text(result), result.expected_limits)


def test_a_survey_is_compared_as_the_population_that_it_stands_for():
    rng = np.random.default_rng(4)
    people = draw(rng, 4000)
    people["weight"] = np.where(people["x"] > 0, 1.0, 4.0)
    survey = people[rng.random(4000) < 1 / people["weight"]]
    fit = cs.conformal("y ~ x + w", survey, sampling="weight")
    assert fit.homeostasis(draw(rng, 500)[["x", "w"]]).checks.loc["covariates", "passed"]
    assert not fit.homeostasis(survey[["x", "w"]]).checks.loc["covariates", "passed"]


def test_a_thin_record_leaves_the_figure_to_the_reference():
    fit = cs.conformal("y ~ x + w", draw(5, 100))
    new = draw(6, 100)[["x", "w"]]
    result = fit.homeostasis(new)
    assert np.isnan(result.expected_limits).all()
    assert "too thin" in text(result)
    curves = "y ~ ns(x, df=4) + ns(w, df=4)"
    assert result.expected_coverage == pytest.approx(fit.homeostasis(new, curves).expected_coverage)
    assert np.isfinite(fit.homeostasis(new, level=0.8).expected_limits).all()
    assert np.isnan(fit.homeostasis(new, curves, level=0.8).expected_limits).all()


def test_a_column_that_the_new_rows_have_left_empty_says_nothing():
    fit = cs.conformal("y ~ z", linear.draw(1000, 7))
    new = linear.draw(500, 8)[["z"]]
    empty = fit.homeostasis(new.assign(w=np.nan))
    assert_allclose(empty.table["coverage"], fit.homeostasis(new).table["coverage"])
    assert empty.expected_coverage == pytest.approx(0.95, abs=0.01)


def test_the_units_of_a_column_change_nothing():
    def foreseen(unit):
        old, new = (each.eval(f"w = w * {unit}") for each in (draw(9, 400), draw(10, 200, 0.5)))
        result = cs.conformal("y ~ x", old).homeostasis(new, level=0.9)
        return result.expected_coverage, *result.expected_limits

    assert_allclose(foreseen(1), foreseen(1e-9), 1e-6)


def test_the_default_reference_takes_only_columns_that_cost_no_row():
    data = linear.draw(400, 11).sort_values("y").assign(row=np.arange(400))
    data["side"] = np.where(data["w"] > 0, "high", "low")
    data["code"] = data["side"].mask(data["row"] == 0, "rare")
    data["gappy"] = data["w"].mask(data["row"] % 50 == 0)
    result = cs.conformal("y ~ z", data).homeostasis()
    assert "A formula with 'w' and 'side' would" in text(result)
    assert result.table.notna().all(axis=None)
