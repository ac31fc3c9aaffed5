"""The back end of torch operations.

On any device but the CPU, and under a compiler, `evaluation.py` calls each primitive's formula in turn. The CPU has no
compiler either, so there each step is a pass over memory, and the rest of this package makes those few and cheap:

    passes.py    rewrites code into torch's own kernels (`kernels.py`), with `shortcuts.py` and `tables.py`
    calls.py     turns that into a flat list of calls, which reuse their temporaries
    cpu.py       runs the calls on blocks that stay in cache
"""
