"""Every operator in plain torch operations. NAME is the value, and NAME_slope its derivative with respect to x.

They serve the eager back end, torch.compile and higher derivatives. x is float32 or float64. A parameter is a float
already rounded to that type, or a tensor of it that broadcasts with x. No formula changes or returns an input.

They are written for speed on the CPU: torch's own operator where it is right, few passes, and no `where` on the common
path, since that costs as much as twenty products. Values work in place on their own temporaries. Slopes are
differentiated by torch, so they work out of place, and use no `abs` or `clamp` whose kink the function does not have.
Piecewise constant slopes are not here.
"""
