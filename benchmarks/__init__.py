"""Times ct2 and its peers: `python -m benchmarks --help`."""
