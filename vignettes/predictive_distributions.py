# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Predictive distributions
#
# Is tomorrow's reading unusual? An interval answers at one level. A distribution answers at all
# levels, and in either direction.
#
# ## From confidence curves to predictive curves
#
# Brownlee's stack loss data follow a chemical plant for 21 days. A confidence curve stacks a
# coefficient's confidence intervals at all levels: cut it at 0.05 for the 95% interval.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.datasets import stackloss

import conformal_stats as cs

plant = stackloss.load_pandas().data
fit = cs.conformal("STACKLOSS ~ AIRFLOW + WATERTEMP + ACIDCONC", plant, method="full")
ax = cs.plot_curves({term: fit.confidence_distribution(term) for term in fit.params.index[1:]})
ax.set(xlabel="coefficient", ylabel="confidence curve")
print(np.round(fit.confidence_distribution("ACIDCONC").interval(0.95), 2))

# %% [markdown]
# The curve for acid concentration is still high at 0, so its interval holds 0. These curves speak
# of parameters, and assume the normal model. A *predictive* curve does the same for a future
# response, and the conformal one assumes no model.
#
# ## The envelope
#
# With 21 rows, a rank is known only to one part in 22. So there are two distribution functions,
# $Q^-$ and $Q^+$, one safe for each direction, with $Q$ between them.

# %%
tomorrow = fit.distribution({"AIRFLOW": [62], "WATERTEMP": [22], "ACIDCONC": [87]})
_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
tomorrow.plot("envelope", level=0.8, ax=left)
tomorrow.plot("pv", level=0.8, ax=right)
print(tomorrow.interval(0.8).round(1))

# %% [markdown]
# The curve never falls below 2/22, however far out we look. No value can be ruled out at the 5%
# level in a two-sided test, and the package says so rather than invent a bound.
#
# ## Three tests
#
# Each function is a p-value for a claim about the new response. Suppose that the claim is a loss
# of 11.

# %%
for alternative in ("greater", "less", "two-sided"):
    print(f"{alternative:>9}: {tomorrow.pvalue(11, alternative).item():.3f}")

# %% [markdown]
# The first is $Q^-(11)$. It is small, which is evidence that the loss will be greater than 11. The
# second is $1 - Q^+(11)$, and the third is $PV(11)$. Full and split conformal tests keep their size
# exactly. Those of jackknife+ and cv+ are only sure to keep twice that size.
#
# The same object is also an ordinary forecast, with a mean, quantiles, draws and a proper score.

# %%
print(f"mean {tomorrow.mean().item():.1f}")
print(tomorrow.quantile([0.1, 0.5, 0.9]).round(1))
print(tomorrow.sample(5, seed=1).round(1))
print(f"P(loss <= 20) = {tomorrow.cdf(20).item():.2f}, CRPS at 20: {tomorrow.crps(20).item():.2f}")

# %% [markdown]
# ## Classical against conformal
#
# When does it matter? Take a straight line with skewed errors, and count the misses on each side
# of a 90% interval. Each side should have 5%.

# %%
rng = np.random.default_rng(1)


def draw(n):
    x = rng.uniform(0, 10, n)
    return pd.DataFrame({"x": x, "y": x + 2 * rng.exponential(size=n)})


skewed = cs.conformal("y ~ x", draw(1000))
new = draw(20_000)
table = skewed.predict(new, level=0.9, classical=True)
for name, prefix in (("conformal", ""), ("classical", "classical_")):
    lower, upper = table[prefix + "lower"], table[prefix + "upper"]
    print(
        f"{name}: {(new['y'] < lower).mean():.1%} below, {(new['y'] > upper).mean():.1%} above, "
        f"width {(upper - lower).mean():.1f}"
    )

# %%
normal = stats.norm(skewed.predict({"x": [5]})["fit"].item(), np.sqrt(skewed.model.scale))
curves = {"conformal": skewed.distribution({"x": [5]}), "classical": normal}
ax = cs.plot_curves(curves | {"truth": stats.expon(5, 2)})

# %% [markdown]
# The classical interval is symmetric, so it wastes room below, where no response falls, and misses
# too often above. The conformal curve follows the truth.
#
# ## Exercises
#
# 1. Refit the plant with the default method, jackknife+, and overlay the two predictive curves.
# 2. Repeat the last comparison with normal errors. What does the conformal interval cost then?
# 3. Compute `skewed.distribution(new).q(new["y"])` and draw its histogram. What shape should it
#    have, and why?

# %% tags=["remove-cell"]
plt.show()
