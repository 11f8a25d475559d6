"""What the summary of a fit says of its held-out rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracle import simulate, words

import conformal_stats as cs


def test_overall_held_out_coverage_is_not_shown_as_a_validation():
    summary = cs.conformal("y ~ x0", simulate("gaussian", 300, 1)).summary()
    assert summary.coverage.loc["all", ["coverage_lower", "coverage_upper"]].isna().all()
    assert "near the level by construction" in words(summary)


@pytest.mark.parametrize("as_text", [False, True])
def test_the_summary_names_an_unused_column_of_clusters(as_text):
    data = simulate("gaussian", 300, 7).assign(site=np.arange(300) % 30, age=np.arange(300) // 10)
    effects = np.random.default_rng(8).normal(size=30)
    clustered = data.assign(y=data["y"] + effects[data["site"]])
    if as_text:
        clustered["site"] = "s" + clustered["site"].astype(str)
    assert "cluster='site'" in words(cs.conformal("y ~ x0", clustered).summary())
    assert "cluster=" not in words(cs.conformal("y ~ x0", clustered, cluster="site").summary(0.9))
    assert "cluster=" not in words(cs.conformal("y ~ x0", data).summary())
    assert "cluster=" not in words(cs.conformal("y ~ x0", data.eval("y = y + age / 9")).summary())


def test_a_loaded_fit_has_the_notices_of_the_columns_that_it_holds():
    rng = np.random.default_rng(9)
    data = simulate("gaussian", 300, 7).assign(site=np.arange(300) % 30)
    data["day"] = pd.date_range("2020", periods=300)
    data["y"] += 2 * rng.normal(size=30)[data["site"]] + rng.normal(size=300).cumsum() / 2

    def loaded(fit):
        return pickle.loads(pickle.dumps(fit))

    for arguments in ({"cluster": "site"}, {"time": "day"}):
        fit = cs.conformal("y ~ x0 + day", data, **arguments)
        assert words(loaded(fit).summary(0.8)) == words(fit.summary(0.8))

    plain = loaded(cs.conformal("y ~ x0", data))
    for notice in ("cluster='site'", "time='day'"):
        assert notice not in words(plain.summary())
        assert notice in words(plain.update(data=data).summary())
