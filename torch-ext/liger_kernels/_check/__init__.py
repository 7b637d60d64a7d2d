"""`python -m liger_kernels check`, and the spec of each op in specs/, which the tests and the benchmarks read too."""
