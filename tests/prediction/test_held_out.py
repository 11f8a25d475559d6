"""Without rows, a fit's distributions are those of its held-out calibration rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ends, simulate

import conformal_stats as cs

DATA = simulate("gaussian", 120, 1).assign(c=np.arange(120) % 30)
DATA.loc[5, "x0"] = np.nan


@pytest.mark.parametrize(
    "arguments", [{}, {"method": "split"}, {"method": "cv+"}, {"cluster": "c"}, {"by": "g"}]
)
def test_they_agree_with_predict_in_slices_and_after_a_pickle(arguments):
    fit = cs.conformal("y ~ x0", DATA, seed=1, **arguments)
    table = fit.predict(level=0.8)
    dist = fit.distribution()
    assert_allclose(ends(dist.interval(0.8)), ends(table))
    assert_allclose(ends(pickle.loads(pickle.dumps(dist[3:9])).interval(0.8)), ends(table[3:9]))


def test_an_outlier_is_ranked_among_the_other_rows():
    data = DATA.dropna().copy()
    data.loc[7, "y"] = 50
    pvalues = cs.conformal("y ~ x0", data).distribution().pvalue(data["y"])
    assert pvalues.idxmin() == 7
    assert pvalues.min() == pytest.approx(2 / len(data))


def test_labels():
    fit = cs.conformal("g ~ x0", DATA.dropna(), "multinomial", seed=1)
    assert fit.distribution().interval(0.6)["labels"].equals(fit.predict(level=0.6)["labels"])
