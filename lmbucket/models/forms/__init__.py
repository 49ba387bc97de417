"""How an architecture's settings and weights are named in transformers and in GluonNLP."""
