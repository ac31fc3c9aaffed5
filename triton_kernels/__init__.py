"""Device code. It installs as `torch_nvops.triton_kernels`, and is private."""
