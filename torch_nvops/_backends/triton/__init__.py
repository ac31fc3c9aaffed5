"""The Triton back end. Triton is slow to import and may be missing, so this is loaded at its first use."""
