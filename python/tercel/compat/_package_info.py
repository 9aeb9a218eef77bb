"""onnxruntime.capi.build_and_package_info."""

from ._site.sitecustomize import VERSION

package_name = "onnxruntime"
__version__ = VERSION
