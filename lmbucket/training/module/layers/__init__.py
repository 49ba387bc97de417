"""Recognises whole layers by their class, and gives each to a graph as one fused operator."""
