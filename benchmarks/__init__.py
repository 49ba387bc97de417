"""lmbucket beside its peers. Not installed; run `python -m benchmarks.NAME --help`."""
