"""The public functions, and their operators in `torch.ops.nvops`.

A function checks its arguments, and then takes one of three ways:

    inside a fused function                              its spelling records a step
    on plain tensors, with no mode, tracer or profiler   straight to its plan
    otherwise                                            through its operator, which they all can see
"""
