"""What a response can be: its support, variance and law."""

from conformal_stats.core.families import standard
