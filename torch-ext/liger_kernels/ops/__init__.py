"""One file for each operation: its formula, its launchers, its autograd Function and its public form."""
