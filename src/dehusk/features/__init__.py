"""Feature definitions: column name parsing, extraction from files, and byte location."""
