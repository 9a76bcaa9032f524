"""Other projects' weight files, built from their published byte layouts.

Nothing here uses Relume: every position comes from an index formula or a table of offsets.
"""

import functools
import hashlib
import json
import math
import struct

import numpy as np
import safetensors.numpy
import torch

RESOURCES = {71: "WEIGHTS_HT", 31: "WEIGHTS_CC_SMALL_FP8"}
LARGE_NUMBERS = {
    71: range(71),
    31: [0, 1, 4, 5, 8, 9, 14, 15, 22, 23, *range(30, 41), 47, 48, 55, 56, 61, 62, 65, 66, 69, 70],
}
STAGES = {  # by their last block in the large network
    **{4: "encoder32", 8: "encoder64", 14: "encoder128", 22: "encoder256", 30: "encoder512"},
    **{38: "vit1024", 47: "decoder512", 55: "decoder256", 61: "decoder128", 65: "decoder64"},
    70: "decoder32",
}
HALVES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).half().numpy()  # by code


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def large_number(name, blocks):
    return LARGE_NUMBERS[blocks][int(name.split(".")[0].removeprefix("block"))]


def stage_of(number):
    return next(stage for last, stage in STAGES.items() if number <= last)


def frame_records(named):
    parts = []
    for name, payload in named.items():
        n = len(payload)
        parts += [
            struct.pack("<Q", len(name)),
            name.encode(),
            struct.pack("<QQQI", n + 40, n + 40, n, 1),
        ]
        parts += [payload, struct.pack("<QQI", 0, 1, n // 2)]
    return b"".join([struct.pack("<Q", 8 + sum(map(len, parts))), *parts])


def make_dll(resources):
    """A PE32+ image whose one section holds `resources` as named RCDATA."""
    address, count, flag = 0x1000, len(resources), 1 << 31

    def node(named, numbered):
        return struct.pack("<12xHH", named, numbered)

    first = 24 + 16 + 8 * count  # each resource then has a language node, a leaf and its name
    tree = node(0, 1) + struct.pack("<II", 10, flag | 24) + node(count, 0)
    tree += b"".join(
        struct.pack("<II", flag | first + 128 * i + 40, flag | first + 128 * i)
        for i in range(count)
    )
    position = first + 128 * count
    for i, (name, data) in enumerate(resources.items()):
        entry = node(0, 1) + struct.pack("<II", 1033, first + 128 * i + 24)
        entry += struct.pack("<II8xH", address + position, len(data), len(name)) + name.encode(
            "utf-16-le"
        )
        tree += entry.ljust(128, b"\0")
        position += len(data)
    return dll_around(b"".join([tree, *resources.values()]))


def dll_around(section):
    """The headers, then one section at address 0x1000 that starts with the resource tree."""
    address, size = 0x1000, len(section)
    head = b"MZ".ljust(0x3C, b"\0") + struct.pack("<I", 64) + b"PE\0\0"
    head += struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022)
    optional = struct.pack("<H30xII16xII44xI", 0x20B, 0x1000, 0x200, address + size, 0x200, 16)
    head += (optional + struct.pack("<16xII", address, size)).ljust(240, b"\0")
    head += struct.pack("<8sIIII12xI", b".rsrc", size, address, size, 0x200, 0x40000040)
    return head.ljust(0x200, b"\0") + section


def write_opendlss(folder, named, blocks):
    """Returns the manifest, which has only the keys that every reader needs."""
    stages, tensors = {}, []
    for name, payload in named.items():
        (block, layer, parameter), stage = name.split("."), stage_of(large_number(name, blocks))
        parts = stages.setdefault(stage, [])
        tensors.append(
            {"name": name, "block": int(block[5:]), "layer": int(layer[5:]), "parameter": parameter}
            | {"stage": stage, "stageOffset": sum(map(len, parts)), "byteLength": len(payload)}
        )
        parts.append(payload)
    manifest = {"totals": {"blockCount": blocks}, "stages": [], "tensors": tensors}
    (folder / "model/stages").mkdir(parents=True)
    for stage, parts in stages.items():
        data, file = b"".join(parts), f"stages/{stage}.bin"
        (folder / "model" / file).write_bytes(data)
        entry = {"id": stage, "file": file, "packedByteLength": len(data)}
        manifest["stages"].append(entry | {"sha256": sha256(data).upper()})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return manifest


def write_packed(path, named, blocks):
    tensors = {name: np.frombuffer(payload, np.uint8) for name, payload in named.items()}
    metadata = {"format": f"dlssnr-{RESOURCES[blocks]}-packed-u8-v2"}
    safetensors.numpy.save_file(tensors, path, metadata)


def digits(*bits):
    """The number whose binary digits are these (value, bit) pairs, highest first."""
    return sum((v >> bit & 1) << place for place, (v, bit) in enumerate(reversed(bits)))


@functools.cache
def fp8_positions(columns):
    """Of a matrix's first 32 inputs. Each further 32 follow alike."""
    k, n = np.ogrid[:32, :columns]
    within = digits((n, 2), (n, 1), (n, 0), (k, 2), (k, 1), (n, 3), (k, 4), (k, 3), (k, 0))
    return 512 * (n // 16) + within


def half_positions(rows, columns):
    k, n = np.ogrid[:rows, :columns]
    within = digits((n, 2), (n, 1), (n, 0), (k, 2), (k, 1), (n, 3), (k, 3), (k, 0))
    return 256 * (k // 16 * -(-columns // 16) + n // 16) + within


def tau(a):
    y, x = np.divmod(a, 8)
    return 32 * (y // 4) + 16 * (x // 4) + 4 * (y % 4) + x % 4


def bias_positions(i, j):
    tile = 1024 * (i // 16) + 256 * (j // 16)
    return tile + 32 * (i % 8) + 8 * (j % 8 // 2) + 4 * (j % 16 // 8) + 2 * (i % 16 // 8) + j % 2


def fields(number, layer):
    """A record's fields in order: (DLSS5-Pytorch's name, MLX-DLSS's, type, shape), or padding."""
    c = int("".join(filter(str.isdigit, stage_of(number))))
    e, narrow = c // 32, 16 * (c == 32)
    a, b = ("ffn_scale", "ffn_cos_skip", "<f2", (c,)), ("attn_scale", "attn_cos_skip", "<f2", (c,))
    qkv, bias = ("qkv", "qkv_weight", "fp8", (c, 3 * c)), ("bias", "attn_bias", "<f2", (e, 4096))
    scale = ("head_scale", "attn_scale", "<f4", (e,))
    out = ("projection", "projection_weight", "fp8", (c, c))
    if number == 39:
        up = ("up_projection", "conv_weight", "fp8", (1024, 512))
        return [up, ("transition_scale", "inp_upsample_sin", "<f2", (512,))]
    if c == 1024:
        w1, w2 = ("w1", "weight", "fp8", (c, 4096)), ("w2", "weight", "fp8", (4096, c))
        unused = (None, "attention_scalar", "<f2", (1,))
        return [[w1, 16], [w2, a], [scale, qkv], [unused], [out, b]][layer]
    if c == 512:
        branches = [
            ("w1", "first_projection_weight", "fp8", (c, c)),
            ("w2", "group_expand_weight", "fp8", (8, 64, 256)),
            ("w3", "group_project_weight", "fp8", (8, 256, 64)),
        ]
        mix, down = (
            ("w4", "weight3", "fp8", (c, c)),
            ("down_projection", "weight", "fp8", (c, 1024)),
        )
        return [branches, [mix, a], [qkv, bias, scale], [out, b], [down, 16]][layer]
    ffn = [
        ("w1", "ffn_expand_weight", "fp8", (e, c, 128)),
        ("w2", "ffn_branch_projection_weight", "fp8", (e, 128, 32)),
        ("w3", "ffn_output_projection_weight", "fp8", (c, c)),
    ]
    if c == 32:
        ffn = [("w1", "weight1", "fp8", (32, 128)), ("w2", "weight2", "fp8", (128, 32))]
    before, after = [16, a, 16], [16]
    if number == 0:
        before = [16, ("input_adapter", "input_adapter_weight", "tiled", (16, 32)), a, 16]
    elif number == 70:
        before = [16, a, ("input_scale", "inp_merge_sin", "<f2", (c,))]
        before.append(("adapter_scale", "inp_merge_cos", "<f2", (c,)))
        after = [16, ("head", "head", "tiled", (32, 4))]
    elif number in (48, 56, 62, 66):
        up = ("up_projection", "weight0", "fp8", (2 * c, c))
        before = [up, narrow, a, narrow, ("transition_scale", "sin", "<f2", (c,))]
    elif number in (4, 8, 14, 22):
        after = [("down_projection", "weight0", "fp8", (c, 2 * c)), narrow]
    return [*ffn, *before, qkv, bias, scale, -4 * e % 16, out, b, *after]


def decode(named, blocks):
    """(record, large number, DLSS5-Pytorch's name, MLX-DLSS's, values), with E4M3 as codes."""
    found = []
    for name, payload in named.items():
        number, offset = large_number(name, blocks), 0
        blend = [("blend_scale", "blend_scale", "<f2", (1,))]
        for field in blend if "blend" in name else fields(number, int(name.split(".")[1][5:])):
            if isinstance(field, int):
                offset += field
                continue
            *names, kind, shape = field
            dtype = {"fp8": "u1", "tiled": "<f2"}.get(kind, kind)
            raw = np.frombuffer(
                payload, dtype, 512 if kind == "tiled" else math.prod(shape), offset
            )
            offset += raw.nbytes
            if kind == "fp8":
                raw = raw.reshape(-1, 32 * shape[-1]).take(fp8_positions(shape[-1]), 1)
            elif kind == "tiled":
                raw = raw[half_positions(*shape)]
            found.append((name, number, *names, raw.reshape(shape)))
        assert offset == len(payload)
    return found


def logical_tensors(decoded):
    tensors, (query, key) = {}, np.ogrid[:64, :64]
    for record, _, _, name, w in decoded:
        prefix, heads = record.rpartition(".")[0], len(w)
        if name == "head":
            tensors[f"{prefix}.out_gain"], name, w = w[:16], "out_conv_weight", w[16:]
        elif name == "attn_bias":
            raw = heads in (1, 16)
            w = w.reshape(-1, 64, 64) if raw else w[:, bias_positions(tau(query), tau(key))]
        elif name == "qkv_weight":
            part, head, d = np.ogrid[:3, : len(w) // 32, :32]
            w = w.take((96 * head + 32 * part + d).ravel(), 1)
        elif name == "ffn_expand_weight":
            e, j, g, r, s = np.ogrid[:heads, :4, :heads, :32, :32]
            w = w[e, 32 * g + r, 32 * j + s]
        elif name == "ffn_branch_projection_weight":
            e, j, r, s = np.ogrid[:heads, :4, :32, :32]
            w = w[e, 32 * j + r, s]
        tensors[f"{prefix}.{name}"] = HALVES.take(w) if w.dtype == np.uint8 else w.copy()
    return tensors


def write_logical(path, tensors, version=18):
    safetensors.numpy.save_file(tensors, path, {"format": f"dlssnr-logical-v{version}"})


def write_package_manifest(folder):
    with (folder / "weights.safetensors").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = {"schemaVersion": 1, "architecture": "mlxdlss.neural-rendering-transformer.v1"}
    manifest["weights"] = {"file": "weights.safetensors", "sha256": digest}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def state_dict(decoded, precision):
    state, (query, key) = {}, np.ogrid[:64, :64]
    for _, number, name, _, w in decoded:
        if name == "bias":
            w = w[:, bias_positions(tau(query), key)]
        tensor = torch.tensor(w)
        if w.ndim > 1 and name != "bias":
            tensor = tensor.mT.contiguous()
        if w.dtype == np.uint8 and precision == "fp16":
            tensor = torch.from_numpy(HALVES.take(tensor.numpy()))
        elif w.dtype == np.uint8:
            tensor = tensor.view(torch.float8_e4m3fn)
        if name:
            state[f"blocks.{number}.{name}"] = tensor
    return state


def write_checkpoint(path, named=None, state=None):
    named = named or {}
    checkpoint = {
        "format_version": 2,
        "native_records": {n: torch.tensor(np.frombuffer(p, np.uint8)) for n, p in named.items()},
        "state_dict": state or {},
        "metadata": {"native_record_sha256": {n: sha256(p) for n, p in named.items()}},
    }
    torch.save(checkpoint, path)


def assert_same(got, want):
    """Two models have the same tensors, bit for bit and in the same types."""
    for field in ("layout", "precision", "blend_scale", "controls"):
        assert getattr(got, field) == getattr(want, field)
    for key, tensor in want.tensors.items():
        found, bits = got.tensors[key], f"u{tensor.itemsize}"
        assert found.dtype == tensor.dtype, key
        assert np.array_equal(found.view(bits), tensor.view(bits)), key
