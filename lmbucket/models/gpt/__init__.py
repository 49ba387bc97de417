"""GPT-2, and causal Transformers of its shape."""
