"""`python -m liger_kernels check`. To add an op, add a row to `table.OPS`."""
