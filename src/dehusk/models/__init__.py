"""Classifiers: training, loading, scoring and serialisation, with one backend for each library."""
