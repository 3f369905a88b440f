"""Locate features in the sample files, and classify each by the locations of its hits."""
