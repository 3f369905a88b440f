"""The EMBER feature formats: columns, extraction of raw records, vectorisation and byte location."""
