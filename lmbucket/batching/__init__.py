"""Buckets, plans, collators, samplers and streams. NumPy only."""
