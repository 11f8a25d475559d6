"""A formula as `by`, through users' calls."""

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs

KINDS = ["equal-tailed", "symmetric", "lower-bound", "upper-bound"]


def draw(rows, seed):
    """Errors that are larger in each of two overlapping groups, and along x."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=rows)
    old, smokes = rng.uniform(size=(2, rows)) < 0.3
    spread = 0.1 + 2 * old + 2 * smokes + 3 * x**2
    return pd.DataFrame(
        {
            "x": x,
            "old": old,
            "smokes": smokes,
            "g": rng.choice(list("abc"), rows),
            "y": x + spread * rng.normal(size=rows),
            "count": rng.poisson(1 + spread),
        }
    )


@pytest.mark.parametrize("interval", KINDS)
@pytest.mark.parametrize(
    "model",
    [
        {"formula": "y ~ x"},
        {"formula": "y ~ x", "scale": "auto"},
        {"formula": "count ~ old"},
        {"formula": "count ~ old", "family": "poisson"},
    ],
    ids=str,
)
def test_one_factor_equals_its_groups(model, interval):
    grouped = cs.conformal(data=draw(300, seed=1), by="g", method="split", seed=1, **model)
    along = cs.conformal(data=draw(300, seed=1), by="~ g", seed=1, **model)
    for new in (draw(30, seed=2), None):
        expected = grouped.predict(new, level=0.8, interval=interval)
        pd.testing.assert_frame_equal(along.predict(new, level=0.8, interval=interval), expected)


def test_it_covers_overlapping_groups_and_a_tilt_where_plain_split_does_not():
    coverages = {"~ old + smokes + x": [], None: []}
    for seed in range(40):
        new = draw(150, seed=100 + seed)
        weightings = new[["old", "smokes", "x"]].astype(float)
        for by, found in coverages.items():
            fit = cs.conformal("y ~ x", draw(400, seed), method="split", by=by, seed=seed)
            ends = fit.predict(new, level=0.8, interval="symmetric")
            found.append(
                new["y"].between(ends["lower"], ends["upper"]) @ weightings / weightings.sum()
            )
    assert (np.mean(coverages["~ old + smokes + x"], axis=0) > 0.785).all()
    assert (np.mean(coverages[None], axis=0) < 0.77).all()


def test_outside_the_data_a_cutoff_stops_at_zero_and_crossed_ends_meet():
    fit = cs.conformal("y ~ x", draw(4000, seed=3), by="~ x", seed=1)
    far = pd.DataFrame({"x": [-3.0]})
    symmetric = fit.predict(far, level=0.8, interval="symmetric")
    np.testing.assert_allclose(symmetric[["lower", "upper"]].iloc[0], symmetric["fit"].item())
    with pytest.warns(cs.ConformalWarning, match="crossed"):
        met = fit.predict(far, level=0.8)
    assert met["lower"].item() == met["upper"].item()


def test_a_row_unlike_the_calibration_rows_is_unbounded():
    fit = cs.conformal("y ~ x", draw(200, seed=4), by="~ x", seed=1)
    with pytest.warns(cs.ConformalWarning, match="unbounded"):
        found = fit.predict(pd.DataFrame({"x": [0.5, 50.0]}), level=0.8)
    assert np.isfinite(found["upper"]).tolist() == [True, False]


@pytest.mark.parametrize("arguments", [{"method": "cv+"}, {"score": "cqr"}, {"cluster": "g"}])
def test_what_does_not_combine_is_refused(arguments):
    with pytest.raises(cs.ConformalError, match="`by` as a formula does not combine"):
        cs.conformal("y ~ x", draw(100, seed=5), by="~ x", **arguments)


def test_it_gives_no_distribution():
    data = draw(100, seed=6)
    with pytest.raises(cs.ConformalError, match="intervals only"):
        cs.conformal("y ~ x", data, by="~ x", seed=1).distribution(data)
