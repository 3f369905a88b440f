"""Extraction of raw EMBER records from files."""
