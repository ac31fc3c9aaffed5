"""Every operator's value and slope in plain torch operations."""
