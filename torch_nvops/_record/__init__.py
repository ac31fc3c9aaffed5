"""The one recorder, behind both `nv.fuse` and `nv.patch`.

Expanding a call of torch's into `Value`s takes many microseconds, and a model repeats its calls. So each is expanded
once, and after that, recording it is two look-ups and an allocation:

    silu(x) * y
        signature    what `silu` gives for a tensor of this shape, type and device      signatures
        kind         the same without its sizes                                         signatures
        recording    the kinds on the tape so far, and how they are joined              recordings
        handle       stands for the result until it is computed                         tape

One interned recording names everything that waits on a tape. Whatever is decided about it is stored on it, down to the
launches, so a repeated call walks no graph. Sizes and numbers are data, and no part of a recording.
"""
