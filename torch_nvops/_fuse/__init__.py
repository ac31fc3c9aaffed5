"""`nv.fuse`: runs a function on proxies, records its steps, and runs the recording as one program.

fuse       the callables that users get
call       one call of such a function: its arguments become proxies, and its results are computed
proxy      the tensors that the body sees
trace      the recording of one call (watch guards what it has read)
trails     the ways that earlier calls have gone, along which nothing need be recorded
results    from a recording to launches (evaluate groups the results)
"""
