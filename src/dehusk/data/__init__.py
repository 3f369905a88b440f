"""Datasets: column roles, leak detection, groups, cohorts, manifests and feature extraction."""
