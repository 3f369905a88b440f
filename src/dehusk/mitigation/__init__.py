"""Train mitigations, select one on validation rows, and compare them on a common test set."""
