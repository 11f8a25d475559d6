"""From atoms and a level to cutoffs."""
