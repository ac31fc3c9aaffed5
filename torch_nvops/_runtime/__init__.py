"""From a call to a back end: plans, autograd and torch.library.

A call takes one of two routes. On ordinary tensors, with no mode or transform active, it goes *directly* from Python
to its cached plan. Otherwise it is *dispatched* through `torch.ops.nvops`, where everything else can see it.
"""
