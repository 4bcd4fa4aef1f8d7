"""The adapter through which the engine reads, allocates and writes torch's tensors."""
