# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Nine rows by hand
#
# What exactly does the package compute? With nine calibration rows, it all fits on a sheet of
# paper. Work each step before you run it.
#
# ## The fit
#
# Split conformal prediction fits on some rows and scores others. Our fitting rows are (0, 1) and
# (10, 21), so the line is $\hat\mu(x) = 1 + 2x$. The calibration rows are below.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import conformal_stats as cs

fitting = pd.DataFrame({"x": [0, 10], "y": [1, 21]})
calibration = pd.DataFrame({"x": range(1, 10), "y": [4, 4, 5, 9, 15, 10, 17, 19, 25]})
fit = cs.conformal("y ~ x", fitting, method="split", calibration=calibration)

# %% [markdown]
# ## Scores and atoms
#
# A row's *score* is its miss, $R_i = y_i - \hat\mu(x_i)$. For the first row it is $4 - 3 = 1$.
#
# Now take a new row with $x = 5$, where the line says 11. Row $i$'s *atom* is the response that
# would miss by as much: $a_i = 11 + R_i$.

# %%
worked = calibration.assign(line=1 + 2 * calibration["x"], score=fit.scores.round().astype(int))
worked["atom"] = 11 + worked["score"]
print(worked.to_string(index=False))
print("sorted atoms:", sorted(worked["atom"]))

# %% [markdown]
# The nine atoms cut the line into ten gaps. If the new row is drawn like the others, its score is
# as likely to take any rank among the ten, so its response is as likely to fall in any gap. That
# is the whole argument, and it never used the line being right.
#
# ## The envelope and the curve
#
# With $m = 9$ atoms,
#
# $$Q^-(y) = \frac{\#\{a_i \le y\} + 1}{m + 1}, \qquad Q^+(y) = \frac{\#\{a_i < y\}}{m + 1},$$
#
# $$Q(y) = \frac{\#\{a_i < y\} + \#\{a_i = y\}/2}{m}, \qquad
# PV(y) = \min\{1,\ 2\min(Q^-, 1 - Q^+)\}.$$
#
# At $y = 9$, one atom is below and one ties. So $Q^- = 3/10$, $Q^+ = 1/10$, $Q = 1.5/9$ and
# $PV = 0.6$. Try 7, 12, 13 and 16.

# %%
dist = fit.distribution({"x": [5]})
print(dist.curve([7, 9, 12, 13, 16]).drop(columns="row").round(3).to_string(index=False))
ax = dist.plot("envelope", level=0.8)

# %% [markdown]
# $Q^-$ is called the *lower* predictive distribution, yet it is the larger number: it puts the
# unknown tenth of the mass at the low end, which is what a safe lower bound needs.
#
# ## The interval
#
# At level 0.8, $\alpha = 0.2$ and $k = \lfloor \alpha(m + 1)/2 \rfloor = 1$. The interval runs
# from the smallest atom to the largest, 8 to 17, and holds eight of the ten gaps. At level 0.6,
# $k = 2$, and it runs from 9 to 15. These are the values where $PV$ exceeds $\alpha$.

# %%
for level in (0.8, 0.6):
    print(level, dist.interval(level).round(6).to_numpy()[0])
ax = dist.plot("pv", level=0.6)

# %% [markdown]
# The symmetric interval ranks the sizes of the misses instead: 0, 1, 1, 2, 2, 2, 3, 4, 6. At level
# 0.8 it takes the second largest, since $\lfloor \alpha(m + 1) \rfloor = 2$, and gives $11 \pm 4$.

# %%
print(dist.interval(0.8, interval="symmetric").round(6))

# %% [markdown]
# As a forecast, the distribution gives each atom the chance 1/9. So its mean is that of the atoms,
# $108/9 = 12$, and its median is the fifth of them, which is 12 too.

# %%
print(f"mean {dist.mean().item():.0f}, median {dist.median().item():.0f}")

# %% [markdown]
# ## Exercises
#
# 1. Work out the 70% lower bound on paper, and check it with `interval="lower-bound"`.
# 2. Why can nine rows give no finite equal-tailed interval at level 0.9? How many would?
# 3. Change the fitting rows to (0, 0) and (10, 0), a useless line. Redo the atoms. Which step of
#    the argument fails, if any?

# %% tags=["remove-cell"]
plt.show()
