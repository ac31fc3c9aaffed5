"""Elementwise programs: what was asked for (`Program`), its typed form (`Code`), and their derivatives."""
