"""Predictions agree with R's. r_values.tsv holds each R line beside the values it gave."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conformal_stats as cs

HERE = Path(__file__).parent
DATA = pd.read_csv(HERE / "r_data.csv", parse_dates=["day"])
CASES = list(pd.read_csv(HERE / "r_values.tsv", sep="\t").itertuples())


@pytest.mark.parametrize("case", CASES, ids=[case.formula for case in CASES])
def test_predictions_agree_with_r(case):
    fit = cs.conformal(case.formula, DATA[:80], family=case.family)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*beyond the boundary knots")
        predicted = fit.predict(DATA[80:], level=0.8)["fit"]
    np.testing.assert_allclose(predicted, np.array(case.predictions.split(), float), atol=1e-6)
