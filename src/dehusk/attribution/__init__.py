"""Everything that calls a model on modified input."""
