"""`nv.fuse`: run a function on proxies, record its steps, and run the recording as one program."""
