"""Wrapped copies of harmless files, made with external packers, installer builders and signing tools."""
