"""Gluon blocks, their losses, the zoo and the model folder."""
