"""The nine feature families of the packware table."""
