#!/usr/bin/env python3
"""Time the model and the iterator: the same as `lmbucket speed`."""

import sys

from lmbucket.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["speed", *sys.argv[1:]]))
