"""Confidence intervals, sampling and metrics on arrays."""
