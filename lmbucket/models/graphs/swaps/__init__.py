"""Operators done by our kernels on the same arrays. Each is a step of a program."""
