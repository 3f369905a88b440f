"""One `ModelBackend` for each library. These modules import their library only inside functions."""
