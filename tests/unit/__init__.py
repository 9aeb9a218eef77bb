"""The C unit tests, and the suite that runs them."""
