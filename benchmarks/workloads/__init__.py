"""What is measured, and the implementations that compete on it."""
