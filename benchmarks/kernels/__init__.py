"""Looks at the Triton kernels with no GPU: what is launched, and what it compiles to."""
