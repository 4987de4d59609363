"""llamasrv's CPU kernels for matmul and flash attention.

`src/` has them in C. These modules compile them, check and time them against ggml's, and hook them into a context.
"""
