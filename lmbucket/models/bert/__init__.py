"""GluonNLP's BERT with its heads, its losses, and weights from the Hugging Face hub."""
