"""A monotone chain on one column can be undone, also beyond the edge of its range."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from conformal_stats.formula import learn_design

FRAME = pd.DataFrame({"y": [0.1, 0.3, 0.5, 0.8], "x": [1.0, 2, 3, 5]})
SCOPE = {"box_cox": lambda y, power: (y**power - 1) / power, "k": 3, "logit": special.logit}
INF = np.inf


def learn(left):
    return learn_design(f"{left} ~ 1", FRAME, SCOPE)


@pytest.mark.parametrize(
    ("left", "increasing", "domain"),
    [
        ("log(y / 1000)", True, [0, INF]),
        ("log(y + 1)", True, [-1, INF]),
        ("log(k - y, base=2)", False, [-INF, 3]),
        ("np.log10(y)", True, [0, INF]),
        ("1 / y", False, [0, INF]),
        ("I(-1 / y)", True, [0, INF]),
        ("1 / (y - 1)", False, [-INF, 1]),
        ("(y - 1)^2", False, [-INF, 1]),
        ("(y - 0.4)^3", True, [-INF, INF]),
        ("y^0.5", True, [0, INF]),
        ("0.5^y", False, [-INF, INF]),
        ("qlogis(y)", True, [0, 1]),
        ("logit(y)", True, [0, 1]),
        ("asin(sqrt(y))", True, [0, 1]),
        ("log(-log(y))", False, [0, 1]),
        ("box_cox(y, -0.5)", True, [0, INF]),
    ],
)
def test_a_chain_maps_both_ways_and_keeps_to_its_domain(left, increasing, domain):
    design, coded = learn(left)
    chain = design.back_transform
    assert (chain.column, chain.increasing) == ("y", increasing)
    np.testing.assert_allclose(chain.forward(FRAME.y), coded.y)
    np.testing.assert_allclose(chain.inverse(coded.y), FRAME.y)
    line = np.r_[-INF, -1e300, np.linspace(-9, -1, 9), -0.0, np.linspace(0, 9, 19), 1e300, INF]
    rising = line if increasing else line[::-1]
    mapped = chain.inverse(rising)
    assert (mapped[1:] >= mapped[:-1]).all()
    np.testing.assert_allclose(mapped[[0, -1]], domain)
    there = chain.forward(rising)
    assert (there[1:] >= there[:-1]).all()
    assert np.isnan(chain.inverse(np.nan))


@pytest.mark.parametrize(
    "left",
    [
        "y",
        "abs(y)",
        "floor(10 * y)",
        "I(y / x)",
        "y * log(y)",
        "(y - 0.4)^2",
        "1 / (y - 0.4)",
        "0 * y",
    ],
)
def test_what_is_no_monotone_chain_is_not_undone(left):
    assert learn(left)[0].back_transform is None
