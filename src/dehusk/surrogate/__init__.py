"""TRUSTEE: small decision trees that approximate a classifier's predictions."""
