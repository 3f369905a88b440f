"""Classification of columns from their names, table statistics and the bytes of the sample files."""
