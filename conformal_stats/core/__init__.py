"""The mathematics, on arrays only."""
