"""References and cases that verify the kernels."""
