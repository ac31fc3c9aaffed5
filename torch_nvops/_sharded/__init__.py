"""Our operators on DTensors. It is slow to import, as DTensor is.

Each decides where its result lies on the mesh, brings its operands there, and runs on this rank's shards as on any
plain tensors. For `silu(x + bias)`, with x cut along its columns:

    x        Shard(1)       stays
    bias     Replicate()    is cut to Shard(0), with no communication
    result   Shard(1)
"""
