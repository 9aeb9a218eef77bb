"""Sessions, model files, engines, weights, caches and limits."""
