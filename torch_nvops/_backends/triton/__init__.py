"""Runs tasks with the kernels in `triton_kernels`. `tasks.py` is the way in.

Triton is slow to import and may be missing, so this package is loaded at its first use.

    both kernels    steps, precision       which Triton function each step is
                    operands, partials     the tensors, and the partial sums that `sums` finishes
                    blocks                 how many blocks a GPU wants
                    launcher, launch       compiling, and a call's work on the host
    pointwise       walk, tiling           its tiles, and the choice among them
                    registers              the order of a long program's steps
    rows            pieces, slabs          views and wide pieces, resolved into tiles
                    row_walk, row_tiling, row_tables
                    side_by_side           views that the pointwise kernel can run
    staged          several launches of those two
    maxout          a kernel of its own, where it stands alone
"""
