"""The pydantic models of `result.json`. Field names and enum values are stored, so they must not change."""
