"""Runs, their pooled measurements, the decision rules, and the comparison of two audits."""
