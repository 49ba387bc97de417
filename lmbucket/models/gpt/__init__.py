"""Causal Transformers: the block, its bodies and its window, and GPT-2's checkpoints."""
