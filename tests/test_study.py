"""Simulation studies."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import conformal_stats as cs
from conformal_stats.designs import FORMULAS, Linear, linear, poisson

SMALL = Linear(n=100, n_new=20)
MODELS = {"a": "y ~ z", "b": {"formula": "y ~ z + w", "method": "split"}}


def run(**arguments):
    return cs.coverage_study(SMALL, MODELS, reps=8, seed=1, **arguments)


def test_a_replicate_can_be_rebuilt_from_its_seed():
    study = run()
    line = study.replicates.query("model == 'a' and scenario == 'shifted'").iloc[3]
    data, scenarios = SMALL(np.random.default_rng(line["seed"]))
    again = cs.conformal("y ~ z", data).evaluate(scenarios["shifted"]).loc["all"]
    assert_allclose([line["coverage"], line["width"]], again[["coverage", "width"]])
    table, first = study.table, study.replicates.query("model == 'a' and scenario == 'iid'")
    assert list(table) == ["scenario", "model", "coverage", "se", "width"]
    assert table["se"][0] == pytest.approx(first["coverage"].std() / np.sqrt(8))


def test_workers_change_nothing():
    assert_frame_equal(run(n_jobs=2).table, run().table, check_exact=True)


def test_on_a_dask_cluster():
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client, joblib.parallel_config("dask"):
        table = run(n_jobs=-1).table
        assert any(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert_frame_equal(table, run().table, check_exact=True)


def test_formulas_see_the_callers_names():
    degree = 2  # noqa: F841
    models = {"named": "y ~ poly(z, degree)", "typed": "y ~ poly(z, 2)"}
    widths = cs.coverage_study(SMALL, models, reps=2, seed=1).table["width"]
    assert widths[0] == widths[1]


def test_functions_do_not_see_the_new_responses():
    def model(data, new, rng):
        assert list(new) == ["z", "w"]
        return cs.conformal("y ~ z + w", data, method="split", seed=rng)

    ours = cs.coverage_study(SMALL, {"b": model}, reps=8, seed=1).table
    assert_frame_equal(ours, run().table.query("model == 'b'").reset_index(drop=True))


def test_failures_are_reported_with_their_seeds():
    def fragile(data, new, rng):
        if data["y"][0] > 0:
            raise ZeroDivisionError("bad luck")
        return cs.conformal("y ~ z", data)

    with pytest.warns(cs.ConformalWarning, match=r"default_rng\(\d+\)\), gave ZeroDivisionError"):
        study = cs.coverage_study(SMALL, {"f": fragile}, reps=10, seed=1)
    assert len(study.failures) + study.replicates["seed"].nunique() == 10
    for seed in study.failures["seed"]:
        assert SMALL(np.random.default_rng(seed))[0]["y"][0] > 0
        assert str(seed) in repr(study.summary())
    with pytest.raises(cs.ConformalError, match="no column 'v'"):
        cs.coverage_study(SMALL, {"typo": "y ~ v"}, reps=2)


@pytest.mark.parametrize(
    ("design", "family", "coverage", "width"),
    [
        (linear, "gaussian", [0.948, 0.760, 0.278, 0.246], [4.07, 6.36, 10.67, 10.61]),
        (poisson, "poisson", [0.587, 0.424, 0.404, 0.387], [7.34, 9.83, 10.09, 15.27]),
    ],
)
def test_the_tables_of_xie_and_zheng(design, family, coverage, width):
    arguments = {"family": family, "method": "split", "score": "residual"}
    models = {formula: {"formula": formula, **arguments} for formula in FORMULAS}
    table = cs.coverage_study(design, models, reps=80, seed=1).table
    assert (table["coverage"][:4] > 0.94).all()
    assert_allclose(table["coverage"][4:], coverage, atol=0.04)
    assert_allclose(table["width"][:4], width, rtol=0.04)


def test_under_the_multiprocessing_backend():
    import numpy as numbers  # noqa: F401

    models = MODELS | {"with a module": "y ~ numbers.tanh(z)"}
    with joblib.parallel_config("multiprocessing"):
        table = cs.coverage_study(SMALL, models, reps=4, seed=1, n_jobs=2).table
    assert_frame_equal(table, cs.coverage_study(SMALL, models, reps=4, seed=1).table)
    assert "with a module" in set(table["model"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler": lambda rng: (linear.draw(50, rng),) * 2}, "must name each table"),
        ({"sampler": lambda rng: (linear.draw(50, rng), {})}, "must name each table"),
        ({"models": {"a": {"formula": "y ~ z", "data": None}}}, "only the sampler gives"),
        ({"reps": True}, "whole number"),
    ],
)
def test_a_mistaken_study_names_its_cause(changes, message):
    arguments = {"sampler": SMALL, "models": {"a": "y ~ z"}, "reps": 1} | changes
    with pytest.raises(cs.ConformalError, match=message):
        cs.coverage_study(**arguments)
