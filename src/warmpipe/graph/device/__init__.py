"""Facts about this machine: its CPU and GPUs, free memory, and torch's global switches."""
