"""Scores, ranks and atoms, with one module per method. Arrays only."""
