"""megalm's own Triton kernels. A kernel set launches them only if its `uses_triton` is set."""
