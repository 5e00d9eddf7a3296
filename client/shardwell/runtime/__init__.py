"""What it takes to move arrays quickly: compiled kernels, reused buffers and threads."""
