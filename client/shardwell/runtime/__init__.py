"""Low-level support for fast array code: compiled kernels, pooled buffers and threads."""
