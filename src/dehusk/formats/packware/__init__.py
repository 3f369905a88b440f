"""The packware table, a pickled pandas DataFrame, parsed without executing the pickle."""
