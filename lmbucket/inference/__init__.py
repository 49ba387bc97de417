"""Evaluating, scoring, rescoring, generating and exporting."""
