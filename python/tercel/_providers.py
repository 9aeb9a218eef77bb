"""Chooses a provider and its options from what onnxruntime's callers pass."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._library import Error, Handle, InvalidArgument, decode, encode, items, library, report
from ._options import reporting, translate

Options = Mapping[str, object]
Provider = str | tuple[str, Options]
_DEVICE_ERROR = 5
_EMPTY_MODEL = bytes.fromhex("08 0a 3a 00 42 02 10 15")  # IR 10, a graph with no node, opset 21
_SUFFIX = "ExecutionProvider"
_SPELLINGS = {"cpu": "CPU", "cuda": "CUDA", "webgpu": "WebGpu"}


def get_devices() -> dict[str, Any]:
    """Every provider's devices, and why a provider has none."""
    return report(library.tercel_report_devices)


def get_available_providers() -> list[str]:
    """The providers that have a device, by onnxruntime's names. The best comes first, and emulated GPUs last."""
    devices = Handle("devices", library.tercel_devices_list)
    names = (device.contents.provider.decode() for device in items(library.tercel_devices_item, devices))
    return [long_name(name) for name in dict.fromkeys(names)]


def get_all_providers() -> list[str]:
    return [long_name(name.decode()) for name in items(library.tercel_provider_name)]


def get_device() -> str:
    return "CPU" if get_available_providers()[0] == long_name("cpu") else "GPU"


def long_name(provider: str) -> str:
    return _SPELLINGS.get(provider, provider.title()) + _SUFFIX


def own_name(provider: str) -> str | None:
    """Tercel's name for a provider, or None if it has none of that kind."""
    name = library.tercel_provider_named(encode(provider.strip()))
    return decode(name) if name else None


def _open(model: str | bytes, settings: Options) -> Handle:
    with reporting(settings) as options:
        if isinstance(model, bytes):
            return Handle("session", library.tercel_session_open_memory, model, len(model), options)
        return Handle("session", library.tercel_session_open, encode(model), options)


@functools.cache
def device_holder(provider: str, device: int) -> Handle | None:
    """A session with an empty model, for tensors that belong to no other. None stands for the host."""
    return None if provider == "cpu" else _open(_EMPTY_MODEL, {"provider": provider, "device": device})


def _why_missing(settings: Options) -> str | None:
    """Why the provider has no such device, whatever its other options are; None if it has."""
    try:
        _open(_EMPTY_MODEL, {key: settings.get(key) for key in ("provider", "device")})
    except Error as error:
        return str(error) if error.code == _DEVICE_ERROR or not own_name(str(settings["provider"])) else None
    return None


def open_session(
    model: str | bytes,
    common: Options,
    providers: Sequence[Provider],
    provider_options: Sequence[Options] | None,
) -> tuple[Handle, Options]:
    return open_on_first_provider(functools.partial(_open, model), common, providers, provider_options)


def open_on_first_provider(
    open_with: Callable[[Options], Handle],
    common: Options,
    providers: Sequence[Provider],
    provider_options: Sequence[Options] | None,
) -> tuple[Handle, Options]:
    """Opens a model on the first listed provider that has a device, and warns of those that it passed over."""
    if provider_options is not None and len(provider_options) != len(providers):
        raise InvalidArgument("providers and provider_options must be equally long")
    for index, provider in enumerate(providers):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        listed = provider_options[index] if provider_options else {}
        settings = translate({"provider": own_name(name) or name, **common, **own, **listed})
        try:
            return open_with(settings), settings
        except Error as error:
            if index == len(providers) - 1:
                raise
            if not (reason := str(error) if error.code == _DEVICE_ERROR else _why_missing(settings)):
                raise
            warnings.warn(f"passing over {name}: {reason}", RuntimeWarning, stacklevel=5)
    return open_with(common), translate(common)
