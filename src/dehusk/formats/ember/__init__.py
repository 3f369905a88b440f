"""The published file formats of EMBER 2017, 2018 and 2024, and tables of anonymous EMBER columns."""
