"""The machine's CPUs, GPUs and RPC workers, and the placement of a model on them."""
