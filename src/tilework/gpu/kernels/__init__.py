"""The Triton kernels. They are ordinary source: layouts and formulas reach them as constant arguments."""
