"""The architectures on which speed is judged. A third are set aside, and nothing may be fitted to those."""
