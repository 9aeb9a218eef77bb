"""The calls about the library as a whole: its version and ABI, the list of devices, the logger, and forking."""

import json
import logging
import os
import re
import sys

import numpy as np
import pytest

import tercel
from tests.support import harness
from tests.support.harness import BUILD, DIGITS, ROOT, run, succeeded


def run_c(folder, body, **settings):
    source = folder / "main.c"
    source.write_text(f"#include <stdio.h>\n#include <tercel.h>\nint main(void) {{ {body} }}")
    succeeded(
        run("cc", f"-I{ROOT}/include", source, BUILD / "libtercel.so", f"-Wl,-rpath,{BUILD}", "-o", folder / "main")
    )
    return succeeded(run(folder / "main", **settings)).splitlines()


def test_the_header_states_the_one_version(tmp_path):
    numbers = "TERCEL_VERSION_MAJOR, TERCEL_VERSION_MINOR, TERCEL_VERSION_PATCH"
    lines = run_c(tmp_path, f'printf("%d.%d.%d\\n", {numbers}); puts(TERCEL_VERSION); puts(tercel_version());')
    assert lines == [tercel.__version__] * 3
    assert (BUILD / "libtercel.so").resolve().name == f"libtercel.so.{tercel.__version__}"


def test_the_released_abi_of_this_major_version_is_kept():
    released = ROOT / f"tests/data/abi-{tercel.__version__.split('.')[0]}.h"
    succeeded(run("cc", "-std=c11", "-fsyntax-only", "-Werror", f"-I{ROOT}/include", released))
    exported = succeeded(run("nm", "--dynamic", "--defined-only", BUILD / "libtercel.so")).split()
    assert set(re.findall(r"(tercel_\w+)\(", released.read_text())) <= set(exported)


LIST_DEVICES = r"""
tercel_devices *list;
if (tercel_devices_list(&list)) return 1;
const tercel_device *d;
for (size_t i = 0; (d = tercel_devices_item(list, i)); i++)
  printf("%s|%d|%s|%s|%s|%lld|%d\n", d->provider, d->index, d->name, d->driver, d->target, (long long)d->memory_bytes,
         d->is_software);
const char *name, *failure;
for (size_t i = 0; (name = tercel_provider_name(i)); i++)
  printf("%s: %s\n", name, (failure = tercel_devices_failure(list, name)) ? failure : "None");
tercel_devices_release(list);
"""


def test_the_list_of_devices_agrees_with_the_report(tmp_path):
    report = json.loads(succeeded(harness.tercel("devices", "--json")))
    keys = ("index", "name", "driver", "target", "memory_bytes")
    devices = [(provider["name"], device) for provider in report["providers"] for device in provider["devices"]]
    devices.sort(key=lambda pair: pair[1]["software"])
    expected = ["|".join(map(str, [name, *map(device.get, keys), int(device["software"])])) for name, device in devices]
    expected += [f"{provider['name']}: {provider['error']}" for provider in report["providers"]]
    assert run_c(tmp_path, LIST_DEVICES) == "\n".join(expected).splitlines()
    assert devices[0][0] == report["auto"]


def test_the_logger_hears_nothing_until_it_is_set(caplog):
    def open_and_run():
        caplog.clear()
        tercel.InferenceSession(DIGITS, providers=["cpu"]).run(None, {"image": np.zeros((2, 1, 8, 8), np.float32)})
        return [(record.levelname, record.getMessage()) for record in caplog.records]

    caplog.set_level(logging.INFO)
    assert not open_and_run()
    tercel.set_logger(logging.getLogger("test"))
    try:
        heard = open_and_run()
    finally:
        tercel.set_logger(None)
    assert [(level, message.split()[0]) for level, message in heard] == [("INFO", "opened"), ("INFO", "compiled")]
    assert not open_and_run()


def test_the_command_says_why_auto_passed_over_a_provider():
    quiet, verbose = (harness.tercel("inspect", DIGITS, "--device=99", *flags) for flags in ([], ["--verbose"]))
    assert "passes over" not in quiet.stderr
    assert re.findall(r"info: auto passes over (\w+): .", verbose.stderr) == ["cuda", "vulkan", "webgpu"]


# A Vulkan loader with one unusable device of the given vendor. With NVIDIA's, any call in a forked child is fatal.
FAKE_LOADER = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static pid_t owner;
static int create(void *info, void *allocator, void **instance) { return *instance = &owner, 0; }
static int list(void *instance, uint32_t *count, void **cards) { return *count = 1, cards && (*cards = &owner), 0; }
static int no_extensions(void *layer, uint32_t *count, void *extensions) { return *count = 0, 0; }
static void describe(void *card, uint32_t *properties) { memset(properties, 0, 64), properties[2] = VENDOR; }
void *vkGetInstanceProcAddr(void *instance, const char *name) {
  if (!owner) owner = getpid();
  if (VENDOR == 0x10DE && owner != getpid()) abort();
  if (!strcmp(name, "vkCreateInstance")) return create;
  if (!strcmp(name, "vkEnumerateInstanceExtensionProperties")) return no_extensions;
  if (!strcmp(name, "vkEnumeratePhysicalDevices")) return list;
  return strcmp(name, "vkGetPhysicalDeviceProperties") ? (void *)abort : describe;
}
"""


@pytest.mark.parametrize(("vendor", "cause"), [(0x10DE, "NVIDIA's driver cannot"), (0x1002, "some drivers cannot")])
def test_a_child_that_the_driver_cannot_serve_is_told_why(tmp_path, vendor, cause):
    (tmp_path / "loader.c").write_text(FAKE_LOADER)
    succeeded(
        run("cc", "-shared", "-fPIC", f"-DVENDOR={vendor}", tmp_path / "loader.c", "-o", tmp_path / "libvulkan.so.1")
    )
    program = (
        "from tests.support.device_sessions import *\n"
        "tercel.get_available_providers()\n"
        "in_a_child(serve_or_refuse, 'vulkan')"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TERCEL_WGPU_LIBRARY": str(tmp_path / "absent.so")}
    environment = os.environ | hidden | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": f"{ROOT}/python:{ROOT}"}
    assert cause in succeeded(run(sys.executable, "-c", program, env=environment))
