"""Numba-compiled loops over arrays."""
