"""A GLM's fits without each row or group of rows, as moves away from the full fit."""
