"""Numbers as text."""

import numpy as np
import pandas as pd
import pytest

from conformal_stats.display.summary import column, percent


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("mean", [5619.2, 10.24, 0.2028, 0.0, np.nan], ["5,619", "10.2", "0.203", "0", ""]),
        ("width", [1.5, 0.25, 0.00042, 1e-17], ["1.500", "0.250", "0.00042", "0.000"]),
        ("t", [3120.4, 5.126, -0.004], ["3,120.40", "5.13", "0.00"]),
        ("coverage", [0.95, 0.001], ["0.950", "0.001"]),
    ],
)
def test_a_large_entry_costs_the_others_no_digits(name, values, expected):
    assert column(pd.Series(values, name=name)) == expected


def test_a_percentage_has_no_exponent():
    assert percent(0.999, 2) == "100%"
