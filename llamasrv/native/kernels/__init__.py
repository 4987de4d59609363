"""llamasrv's CPU kernels, and the threads that compute a graph with them.

`src/` has them in C. These modules compile them, check and time them against ggml's, and hook them into a context.
"""
