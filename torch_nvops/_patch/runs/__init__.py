"""What becomes of a *run*: the pending steps that a value depends on.

decide     fuses it, cuts it, or leaves a step to torch
choice     looks at one run, for decide
costs      what it would move and keep in torch, and what it does when fused
views      checks the strides of a run that reads a view of an intermediate
residuals  keeps the narrow term of a sum, where the wide one is kept anyway
logits     writes logits that the program keeps in the launch of their loss
actions    carries a decision out; fusion is the action that launches a kernel
"""
