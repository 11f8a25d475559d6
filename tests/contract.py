"""What every fit must do, whichever parts it is made of."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from oracle import KINDS, ends
from pandas.testing import assert_frame_equal

from conformal_stats.core.scores.labels import LabelDistribution
from conformal_stats.fitting.source import source_of

LEVEL = 0.7


def check_fit(fit, new):
    """`new` has six complete rows with responses."""
    fitted = source_of(fit).fitted
    new = new.set_axis(list("abcdea"))
    new.iloc[3, 0] = np.nan
    table = fit.predict(new, LEVEL)
    assert table.index.equals(new.index)
    assert table["fit"].isna().tolist() == [row == 3 for row in range(6)]
    assert table.isna().all(axis=1).tolist() == table.isna().any(axis=1).tolist()
    assert ("size" in table) == fitted.family.discrete
    assert ("labels" in table) == fitted.family.has_labels
    assert_frame_equal(pickle.loads(pickle.dumps(fit)).predict(new, LEVEL), table)
    assert_frame_equal(fit.predict(new[2:4], LEVEL), table[2:4], check_dtype=False)
    assert len(fit.predict(new.head(0), LEVEL)) == 0
    if "lower" not in table:
        return
    assert not (table["lower"] > table["upper"]).any()
    if not fitted.rule.has_distribution:
        return
    # Sets that take each label by its own p-value come in no other kind.
    if not isinstance(fit.distribution(new)._distribution, LabelDistribution):
        check_nesting(fit, new.dropna())
        check_distribution(fit.distribution(new), fit.predict(new, LEVEL, "equal-tailed"), new)


def check_nesting(fit, new):
    for kind in KINDS:
        inner = ends(fit.predict(new, 0.5, kind))
        outer = ends(fit.predict(new, LEVEL, kind))
        assert (outer[:, 0] <= inner[:, 0]).all()
        assert (inner[:, 1] <= outer[:, 1]).all()


def check_distribution(dist, table, new):
    """The equal-tailed interval is where the predictive curve exceeds α."""
    assert_array_equal(ends(dist.interval(LEVEL, "equal-tailed")), ends(table))
    lower, upper = ends(table).astype(float).T
    support = dist._distribution.support
    step = 1 if support.discrete else 1e-6
    for y in (new["y"].to_numpy(), lower, upper, lower - step, upper + step):
        is_possible = (y >= support.lowest) & (y <= np.min(support.highest)) & ~np.isnan(lower)
        y = np.where(is_possible, y, np.nan)
        is_inside = (lower <= y) & (y <= upper)
        assert_array_equal(dist.pv(y) > 1 - LEVEL + 1e-12, is_inside)
    curve = dist[:2].curve([0, 1])
    assert ((curve["q_plus"] <= curve["q"]) & (curve["q"] <= curve["q_minus"] + 1e-12)).all()


def check_reports(fit, new):
    """`new` has 300 rows with responses, drawn like the fitted ones."""
    assert "Guarantee" in repr(fit.summary(LEVEL))
    line = fit.evaluate(new, LEVEL).iloc[0]
    table = fit.predict(new, LEVEL)
    if "labels" in table:
        covered = [y in labels for y, labels in zip(new["y"], table["labels"], strict=True)]
    else:
        covered = new["y"].between(table["lower"], table["upper"])
    weights = new.get(source_of(fit).fitted.call.sampling)
    assert line["n"] == len(new)
    assert line["coverage"] == pytest.approx(np.average(covered, weights=weights))
    # With 60 calibration rows, the coverage of one fit has a standard deviation of 0.065.
    assert line["coverage"] > LEVEL - 0.2
    assert "size" in table or line["coverage"] < LEVEL + 0.2
