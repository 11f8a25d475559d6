"""The version is the installed one."""

from importlib.metadata import version

import conformal_stats as cs


def test_version():
    assert cs.__version__ == version("conformal_stats")
    assert not hasattr(cs, "__author__")
