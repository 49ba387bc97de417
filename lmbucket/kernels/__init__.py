"""The C kernels, each wrapped beside its twin in stock operators."""
