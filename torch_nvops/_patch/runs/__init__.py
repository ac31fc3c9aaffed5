"""What becomes of a *run*: the pending steps that a value depends on.

decide     fuses it, cuts it, or leaves a step to torch
costs      what it would move and keep in torch, and what it does when fused
actions    carries a decision out
"""
