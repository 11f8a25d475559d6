"""Which rows fit and which are scored. Each module registers its method."""

from conformal_stats.core.methods import cv, full, jackknife, split
