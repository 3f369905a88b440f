"""TabNet (Arik and Pfister, 2021) for very wide tables. All modules but `settings` and `scaling` need PyTorch."""
