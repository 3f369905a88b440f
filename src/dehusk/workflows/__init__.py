"""The public functions: each validates its options, calls the lower layers and returns a result."""
