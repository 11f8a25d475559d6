"""Full conformal's ends are where the rank flips under refits."""

import numpy as np
import pytest
from oracle import design, simulate

import conformal_stats as cs


def studentised(x, y, weights):
    x, y = x * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    hat = x @ np.linalg.pinv(x)
    freedom = 1 - hat.diagonal()
    return np.where(freedom > 1e-10, (y - hat @ y) / np.sqrt(np.maximum(freedom, 1e-10)), 0)


def inside(x, y, weights, kind, alpha):
    """Whether the last row is in the set, by a refit."""
    scores = studentised(x, y, weights)
    above, below = (np.mean(side * (scores - scores[-1]) >= -1e-11) for side in (1, -1))
    pvalue = {
        "equal-tailed": 2 * min(above, below),
        "symmetric": np.mean(np.abs(scores) >= abs(scores[-1]) - 1e-11),
        "lower-bound": below,
        "upper-bound": above,
    }[kind]
    return pvalue > alpha + 1e-12


@pytest.mark.parametrize("kind", ["equal-tailed", "symmetric", "lower-bound", "upper-bound"])
@pytest.mark.parametrize("case", ["plain", "weights", "level seen once", "far"])
def test_ends_are_where_the_rank_flips(case, kind):
    data, new = simulate("gaussian", 39, 1).assign(c=0), simulate("gaussian", 6, 2).assign(c=0)
    if case != "weights":
        data["w"] = new["w"] = 1.0
    if case == "far":
        new["x0"] *= 30
    if case == "level seen once":
        data.loc[0, "c"] = new.loc[:2, "c"] = 1
    fit = cs.conformal("y ~ x0 + x1 + c", data, method="full", weights="w")
    table, names = fit.predict(new, 0.8, kind), ("x0", "x1", "c")
    checked = 0
    for row in range(len(new)):
        x = np.vstack([design(data, names), design(new, names)[row]])
        weights = np.append(data["w"], new["w"][row])
        for end, outward in ((table["lower"][row], -1e-6), (table["upper"][row], 1e-6)):
            if np.isfinite(end):
                assert inside(x, np.append(data["y"], end - outward), weights, kind, 0.2)
                assert not inside(x, np.append(data["y"], end + outward), weights, kind, 0.2)
                checked += 1
    assert checked >= len(new)


def test_pvalues_are_the_ranks_of_refits():
    data, new = simulate("gaussian", 30, 3), simulate("gaussian", 10, 4)
    found = cs.conformal("y ~ x0 + x1", data, method="full").distribution(new).q_minus(new["y"])
    for row in range(len(new)):
        x, y = np.vstack([design(data), design(new)[row]]), np.append(data["y"], new["y"][row])
        scores = studentised(x, y, np.ones(31))
        assert found[row] == pytest.approx(np.mean(scores <= scores[-1]))


def test_a_coinciding_line_ties_everywhere():
    data = simulate("gaussian", 19, 5).assign(c=[1] + [0] * 18)
    fit = cs.conformal("y ~ x0 + c", data, method="full")
    with pytest.warns(cs.ConformalWarning, match="share a level"):
        table = fit.predict(data.head(2), 0.95, "symmetric")
    assert np.isinf(table["upper"]).tolist() == [True, False]
