"""A small model with every sort of weight, and the engine format as docs/engines.md gives it."""

import json
import os
import resource
import signal
import struct

import numpy as np

from tests.support.harness import BUILD, Case, node, succeeded, tercel

HEADER, SECTION = struct.Struct("<8sIIQQQ"), struct.Struct("<II16sQQQ")
GRAPH, TENSOR, OPTION, ORIGIN, KERNEL, PACKED_WEIGHT = 1, 2, 3, 256, 257, 258
STAND_IN = BUILD / "tests/fake_cuda"
_PRIMES = (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
_MASK = 2**64 - 1


def weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"first": (32, 96), "bias": (96,), "second": (96, 16), "gain": ()}
    return {name: np.asarray(random.standard_normal(shape) / 4, np.float32) for name, shape in shapes.items()}


def rows(count=3):
    return np.linspace(-1, 1, count * 32, dtype=np.float32).reshape(count, 32)


def expected(given, x):
    return np.maximum(x @ given["first"] + given["bias"], 0) @ given["second"] * given["gain"]


def layers(seed=0):
    nodes = [
        node("MatMul", ["x", "first"], ["a"]),
        node("Add", ["a", "bias"], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("MatMul", ["c", "second"], ["d"]),
        node("Mul", ["d", "gain"], ["y"]),
    ]
    given = weights(seed)
    return Case(nodes, {"x": rows()}, {"y": expected(given, rows())}, given, shapes={"x": ["n", 32], "y": ["n", 16]})


def on_stand_in(*words, env=None, **settings):
    """The command on the stand-in driver, which holds memory and checks calls but runs no kernel."""
    env = {**os.environ, "LD_LIBRARY_PATH": str(STAND_IN), **(env or {})}
    return tercel(
        *words, "--provider=cuda", env={key: value for key, value in env.items() if value is not None}, **settings
    )


def loading(model, *words, **settings):
    return json.loads(succeeded(on_stand_in("inspect", model, "--json", *words, **settings)))["loading"]


def _rotated(word, bits):
    word &= _MASK
    return (word << bits | word >> 64 - bits) & _MASK


def xxh64(data, seed=0):
    one, two, three, four, five = _PRIMES

    def absorb(lane, word):
        return _rotated(lane + word * two, 31) * one & _MASK

    end, total = len(data) // 32 * 32, seed + five
    if end:
        lanes = [seed + one + two, seed + two, seed, seed - one]
        for stripe in struct.iter_unpack("<4Q", data[:end]):
            lanes = list(map(absorb, lanes, stripe))
        total = sum(map(_rotated, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            total = (total ^ absorb(0, lane)) * one + four
    total, rest = total + len(data), data[end:]
    while len(rest) >= 8:
        total, rest = _rotated(total ^ absorb(0, int.from_bytes(rest[:8], "little")), 27) * one + four, rest[8:]
    if len(rest) >= 4:
        total, rest = _rotated(total ^ int.from_bytes(rest[:4], "little") * one, 23) * two + three, rest[4:]
    for byte in rest:
        total = _rotated(total ^ byte * five, 11) * one
    for shift, factor in ((33, two), (29, three), (32, 1)):
        total &= _MASK
        total = (total ^ total >> shift) * factor
    return total & _MASK


def checksum(data):
    return sum(xxh64(data[at : at + 2**20], at >> 20) for at in range(0, len(data), 2**20)) & _MASK


def sections(data):
    """Each as (kind, stored type, key, offset, size, checksum)."""
    _, _, count, offset, _, _ = HEADER.unpack_from(data)
    return list(SECTION.iter_unpack(data[offset : offset + count * SECTION.size]))


def sealed(data, version=1, table=None):
    """The engine with another version or table, and checksums to match."""
    magic, _, _, offset, _, _ = HEADER.unpack_from(data)
    table = table or sections(data)
    packed = b"".join(SECTION.pack(*section) for section in table)
    start = HEADER.pack(magic, version, len(table), offset, checksum(packed), 0)[:32]
    return start + struct.pack("<Q", checksum(start)) + data[HEADER.size : offset] + packed


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


def limit_file_size(size):
    """In a child process: writing then fails as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
