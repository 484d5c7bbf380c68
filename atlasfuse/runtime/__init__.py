"""How code runs: compiled kernels, threads, and the machine's limits."""
