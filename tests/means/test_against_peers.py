"""Means, contrasts and slopes against emmeans and marginaleffects. The scripts lie beside this."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.genmod import families

import conformal_stats as cs

HERE = Path(__file__).parent
DATA = pd.read_csv(HERE / "rows.csv").eval("lifted = amount + 1")
VALUES = pd.concat(pd.read_csv(HERE / f"{name}_values.tsv", sep="\t") for name in ("r", "peer"))
TERMS = "a * b + z + log(x) + a:x"
SURVEY = {"sampling": "w", "cluster": "unit"}
CASES = {
    "gaussian": (f"y ~ {TERMS}", "gaussian", {}),
    "weighted": (f"y ~ {TERMS}", "gaussian", {"weights": "w"}),
    "robust": (f"y ~ {TERMS}", "gaussian", {"cov_type": "HC3"}),
    "gamma": (f"amount ~ {TERMS}", "gamma", {}),
    "inverse link": (f"amount ~ {TERMS}", families.Gamma(), {}),
    "inverse_gaussian": (f"lifted ~ {TERMS}", "inverse_gaussian", {}),
    "tweedie": (f"claims ~ {TERMS}", "tweedie", {}),
    "poisson": (f"count ~ {TERMS}", "poisson", {}),
    "quasipoisson": (f"count ~ {TERMS}", "quasipoisson", {}),
    "negative_binomial": (f"count ~ {TERMS}", "negative_binomial", {}),
    "exposure": (f"count ~ {TERMS}", "poisson", {"exposure": "t"}),
    "binomial": (f"event ~ {TERMS}", "binomial", {}),
    "probit": (f"event ~ {TERMS}", families.Binomial(families.links.Probit()), {}),
    "trials": (f"hits ~ {TERMS}", "quasibinomial", {"trials": "n"}),
    "split plot": (f"crop ~ {TERMS} + (1 | block/a)", "gaussian", {}),
    "random slope": (f"growth ~ {TERMS} + (x | unit)", "gaussian", {}),
    "crossed": (f"I(crop + growth) ~ {TERMS} + (1 | block) + (1 | unit)", "gaussian", {}),
    "smooth": ("y ~ a * b + z + s(x)", "gaussian", {}),
    "smooth counts": ("count ~ a * b + z + s(x)", "poisson", {}),
    "survey": (f"y ~ {TERMS}", "gaussian", SURVEY),
    "binary survey": (f"event ~ {TERMS}", "binomial", SURVEY),
    "logged": ("log(amount) ~ a + ns(x, 3)", "gaussian", {}),
    "ordinal": ("grade ~ a + b + log(x)", "ordinal", {}),
    "multinomial": ("grade ~ a + b + log(x)", "multinomial", {}),
    "cox": ("Surv(amount, status) ~ a * b + x", "cox", {}),
    "weibull": ("Surv(amount, status) ~ a * b + x", "weibull", {}),
    "lognormal": ("Surv(amount, status) ~ a * b + x", "lognormal", {}),
}
GRID = {"over": "balanced"}
BACK = {"over": "balanced", "back_transform": True}
QUESTIONS = {
    "means": lambda fit: fit.means(["a", "b"], **GRID),
    "pairs": lambda fit: fit.contrasts("b", by="a", **GRID),
    "reference": lambda fit: fit.contrasts("b", kind="reference", **GRID),
    "weights": lambda fit: fit.contrasts("a", kind={"u": [-2, 1, 1], "v": [0, -1, 1]}, **GRID),
    "ratios": lambda fit: fit.contrasts("a", kind="consecutive", ratio=True, **GRID),
    "slopes": lambda fit: fit.slopes("x", by="a", **GRID),
    "carried back": lambda fit: fit.means("a", **BACK),
    "ratios carried back": lambda fit: fit.contrasts("a", ratio=True, **BACK),
    "label means": lambda fit: fit.means("a", **GRID),
    "label reference": lambda fit: fit.contrasts("a", kind="reference", **GRID),
    "rows": lambda fit: fit.predict(DATA.head(5), interval="confidence"),
    "row means": lambda fit: fit.means("a"),
    "row reference": lambda fit: fit.contrasts("b", kind="reference"),
    "row slope": lambda fit: fit.slopes("x"),
}


@cache
def fitted(case):
    formula, family, arguments = CASES[case]
    return cs.conformal(formula, DATA, family, seed=1, **arguments)


@pytest.mark.parametrize(("case", "question"), VALUES.groupby(["case", "question"]).groups)
def test_against_a_peer(case, question):
    lines = VALUES[(VALUES["case"] == case) & (VALUES["question"] == question)]
    theirs = {line.column: np.array(line.numbers.split(), float) for line in lines.itertuples()}
    ours = QUESTIONS[question](fitted(case))
    assert_allclose(ours["std_error"], theirs["std_error"], rtol=1e-4)
    assert_allclose((ours["estimate"] - theirs["estimate"]) / theirs["std_error"], 0, atol=1e-4)
    if "pvalue" in theirs:
        assert_allclose(ours["pvalue"], theirs["pvalue"], atol=0.005)
    # On a regridded scale emmeans' limits of a mean are symmetric, and ours are on the link's.
    if "lower" in theirs and (question != "means" or CASES[case][1] == "gaussian"):
        for end in ("lower", "upper"):
            gaps = (ours[end] - theirs[end]) / (theirs["upper"] - theirs["lower"])
            assert_allclose(gaps, 0, atol=0.01 if "pvalue" in theirs else 1e-3)
