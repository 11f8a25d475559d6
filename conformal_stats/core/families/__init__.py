"""What a response can be: its support, variance and law. Each module registers its families."""

from conformal_stats.core.families import amounts, binary, counts, gaussian, labels, survival
