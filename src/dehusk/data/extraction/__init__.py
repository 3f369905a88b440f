"""Feature extraction from PE files into a table."""
