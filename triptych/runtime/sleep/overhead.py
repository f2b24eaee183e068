"""What a process keeps of a GPU even while it sleeps. The planner reads it too, so this module imports no torch."""

# Each process's CUDA context and kernels lie outside torch's allocator.
CUDA_OVERHEAD = 2**30
