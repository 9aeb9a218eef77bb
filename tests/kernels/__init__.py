"""The generated GPU kernels: which one is chosen, and that each is right."""
