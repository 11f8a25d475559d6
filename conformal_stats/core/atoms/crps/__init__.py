"""The continuous ranked probability score, ∫ (F(t) − 1{y ≤ t})² dt, and the mean."""
