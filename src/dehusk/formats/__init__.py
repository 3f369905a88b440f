"""Readers and writers of table files, and readers of CAPE and capa reports. `registry` lists the table formats."""
