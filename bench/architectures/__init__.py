"""Times the architectures of zoo/architectures beside the peers, and ranks the time that kernels lose."""
