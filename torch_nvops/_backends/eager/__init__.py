"""The back end of torch operations."""
