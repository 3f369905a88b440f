"""In-memory types, errors, seeds and the verdict taxonomy. Imports no other dehusk package."""
