"""Multinomial and proportional-odds regression."""
