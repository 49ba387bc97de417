"""Writing text with a left-to-right model: sampling, beam search and streaming."""
