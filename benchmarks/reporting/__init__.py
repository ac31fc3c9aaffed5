"""What the parts report with: figures and their noise, targets, and tables."""
