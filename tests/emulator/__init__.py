"""CUDA without a GPU: g++ builds the same .cu files, and a fake driver runs them on CPU tensors."""
