"""Cheaper float32 formulas, for results that are rounded to 16 bits."""
