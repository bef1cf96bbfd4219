"""The fused INT8 CPU backend, whose kernels are generated as LLVM IR and compiled for the host."""
