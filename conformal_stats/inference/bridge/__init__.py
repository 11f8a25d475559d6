"""A fit as statsmodels itself fits it. These modules import statsmodels, so import them late."""
