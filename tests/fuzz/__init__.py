"""The fuzz targets, and the suite that runs them under sanitizers."""
