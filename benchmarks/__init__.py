"""Times liger_kernels beside its peers in one run: `python -m benchmarks --help`."""
