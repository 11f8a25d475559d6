"""A fit as statsmodels itself fits it. Import `results` late, as it imports statsmodels."""

from conformal_stats.inference.bridge import formula
