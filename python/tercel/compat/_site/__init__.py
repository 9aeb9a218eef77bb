"""What a child process needs on its PYTHONPATH to get the stand-in."""
