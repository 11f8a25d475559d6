"""A formula that was stored in format 1 means what it meant."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose


@pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")
def test_formulas_keep_their_meaning():
    """Format 1 wrote these, with `%in%`, periods, a category of numbers, and hidden functions."""
    stored = pickle.loads(Path(__file__).with_name("formulas_1.pickle").read_bytes())
    assert len(stored["fits"]) == 5
    for fit, expected in zip(stored["fits"], stored["intervals"], strict=True):
        assert_allclose(fit.predict(fit._fitted.data, 0.8), expected)


def test_the_names_in_a_pickled_model_of_format_2_are_still_found():
    for module, name in [("bridge", "FormulaGLMResults"), ("rescaled", "RescaledGLM")]:
        found = pickle.loads(f"cconformal_stats.regression.{module}\n{name}\n.".encode())
        assert found.__name__ == name
