#!/usr/bin/env python3
"""Train a language model: the same as `lmbucket train`."""

import sys

from lmbucket.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
