"""Measures torch-nvops beside eager PyTorch, torch.compile and Liger. Run `python -m benchmarks --help`.

    workloads/    what is measured: expressions and models, each as every contender spells it
    parts/        how: each part lists its jobs, and turns their rows into tables and verdicts
    harness/      clocks, settings, fresh processes, compiling ahead, and the journal of finished jobs
    kernels/      what needs no GPU: counts of bytes, machine code, and a mock of the driver
    reporting/    a figure with its noise, a target, a table

A row is a dict that JSON can hold, such as {"case": "relu", "contender": "ours", "forward": [µs of each round]}.
"""
