"""Reading text, tokenizers, vocabularies, stores and downloads. NumPy only."""
