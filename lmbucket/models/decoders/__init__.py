"""Causal Transformers: their blocks, bodies and window, and each family of checkpoints."""
