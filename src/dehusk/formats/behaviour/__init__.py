"""Readers of CAPE sandbox reports and capa results, which are joined to a table by file hash."""
