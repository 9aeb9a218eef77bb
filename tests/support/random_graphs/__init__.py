"""Seeded random ONNX graphs, written in ONNX's test layout so that any provider can run them."""

from .cases import HALF_TOLERANCE, write_case

__all__ = ["HALF_TOLERANCE", "write_case"]
