"""The operators on DTensors: each rank runs the ordinary operator on its shards. Slow to import, as DTensor is."""
