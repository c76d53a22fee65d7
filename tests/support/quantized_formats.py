"""Writes checkpoints in the published quantised formats, each beside a float32 twin.

A format turns a matrix [N, K] into its stored tensors, by the last part of their names, and the
values that those stand for. tests/extended checks the same layouts against their makers' code.
"""

import json
import re
import shutil
from functools import partial

import numpy as np

from tests.support.checkpoints import Typed, save_safetensors

WHOLE = 1 << 30
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def by_block(reduce, weights, rows, columns):
    across = reduce.reduceat(weights, np.arange(0, weights.shape[1], columns), axis=1)
    return reduce.reduceat(across, np.arange(0, len(weights), rows), axis=0)


def spread(blocks, shape, rows, columns):
    return blocks[np.arange(shape[0]) // rows][:, np.arange(shape[1]) // columns]


def typed(values, dtype):
    """Rounds to a type. Gives the tensor to store, and its values."""
    import torch

    kinds = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    kinds |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
    if dtype == "F8_E4M3":
        values = np.clip(values, -448, 448)
    tensor = torch.from_numpy(np.array(values, np.float32, order="C")).to(kinds[dtype])
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
    return Typed(dtype, tensor.view(bits).numpy()), tensor.float().numpy()


def words(codes, bits, order=None):
    """Packs along the last dimension, from the lowest bits up."""
    each = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % each)]).astype(np.uint32)
    fields = padded.reshape(len(codes), -1, each)[..., order or slice(None)]
    return (fields << bits * np.arange(each, dtype=np.uint32)).sum(-1, np.uint32)


def fp8(weights, rows=WHOLE, columns=WHOLE, name="weight_scale", dtype="F32"):
    scales = by_block(np.maximum, np.abs(weights), rows, columns) / 448
    if dtype == "F8_E8M0":
        scales = 2 ** np.ceil(np.log2(scales))
    stored, scales = typed(scales, dtype)
    if rows == WHOLE:
        stored = Typed(dtype, stored.array.reshape(()))
    scales = spread(scales, weights.shape, rows, columns)
    codes, values = typed(weights / scales, "F8_E4M3")
    return {"weight": codes, name: stored}, values * scales


def integers(weights, bits, group, symmetric, dtype):
    """Unsigned codes and zeros, the stored scales, and the values."""
    top = 2**bits - 1
    high = by_block(np.maximum, np.abs(weights) if symmetric else weights, 1, group)
    low = -high if symmetric else by_block(np.minimum, weights, 1, group)
    stored, scales = typed((high - low) / top, dtype)
    zeros = np.full(high.shape, 2 ** (bits - 1)) if symmetric else np.round(-low / scales)
    zeros = np.clip(zeros, 0, top)
    scale, zero = (spread(each, weights.shape, 1, group) for each in (scales, zeros))
    codes = np.clip(np.round(weights / scale) + zero, 0, top)
    return codes, zeros, stored, (codes - zero).astype(np.float32) * scale


def signed_bytes(weights, group=WHOLE, symmetric=True):
    codes, zeros, scales, values = integers(weights, 8, group, symmetric, "BF16")
    tensors = {"weight": Typed("I8", (codes - 128).astype(np.int8)), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = Typed("I8", (zeros - 128).astype(np.int8))
    return tensors, values


def packed(weights, bits=4, group=32, symmetric=True):
    codes, zeros, scales, values = integers(weights, bits, group, symmetric, "BF16")
    tensors = {"weight_packed": Typed("I32", words(codes, bits)), "weight_scale": scales}
    tensors["weight_shape"] = Typed("I64", np.array(weights.shape, np.int64))
    if not symmetric:
        tensors["weight_zero_point"] = Typed("I32", words(zeros.T, bits).T)
    return tensors, values


def awq(weights, group=32):
    codes, zeros, scales, values = integers(weights, 4, group, False, "F16")
    parts = {"qweight": codes, "qzeros": zeros}
    tensors = {name: Typed("I32", words(each.T, 4, AWQ_ORDER)) for name, each in parts.items()}
    return tensors | {"scales": Typed("F16", scales.array.T)}, values


def gptq(weights, bits=4, group=32, symmetric=True, version=1):
    codes, zeros, scales, values = integers(weights, bits, group, symmetric, "F16")
    zeros = words(zeros.T, bits)
    if version == 1:
        zeros -= words(np.ones((1, 32 // bits)), bits)
    return {
        "qweight": Typed("I32", words(codes, bits).T),
        "qzeros": Typed("I32", zeros),
        "scales": Typed("F16", scales.array.T),
        "g_idx": Typed("I32", np.arange(weights.shape[1], dtype=np.int32) // group),
    }, values


def e2m1(scaled):
    codes = np.abs(np.abs(scaled)[..., None] - E2M1).argmin(-1)
    values = np.where(scaled < 0, -E2M1[codes], E2M1[codes])
    codes = (codes + 8 * (scaled < 0)).astype(np.uint8)
    return Typed("U8", codes[:, 0::2] | codes[:, 1::2] << 4), values


def mxfp4(weights):
    exponents = np.ceil(np.log2(by_block(np.maximum, np.abs(weights), 1, 32) / 6))
    scales = spread(2**exponents, weights.shape, 1, 32)
    codes, values = e2m1(weights / scales)
    stored = Typed("U8", (exponents + 127).astype(np.uint8))
    return {"weight_packed": codes, "weight_scale": stored}, values * scales


def nvfp4(weights, modelopt):
    factor = np.float32(np.abs(weights).max() / (6 * 448))
    stored, scales = typed(by_block(np.maximum, np.abs(weights), 1, 16) / (6 * factor), "F8_E4M3")
    scales = spread(scales, weights.shape, 1, 16) * factor
    codes, values = e2m1(weights / scales)
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": typed(factor, "F32")[0]}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": typed([1 / factor], "F32")[0]}
    return tensors | {"weight_scale": stored}, values * scales


def compressed(layout, ignore=("lm_head",), targets=("Linear",), **weights):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    settings = {"format": layout, "config_groups": groups, "ignore": list(ignore)}
    return {"quant_method": "compressed-tensors", **settings}


def fp8_blocks(rows, columns, dtype="F32", **keys):
    settings = {"quant_method": "fp8", "weight_block_size": [rows, columns], **keys}
    return settings, partial(fp8, rows=rows, columns=columns, name="weight_scale_inv", dtype=dtype)


FLOAT8 = partial(compressed, "float-quantized", type="float", num_bits=8)
PACKED = partial(compressed, "pack-quantized", type="int", strategy="group")
BYTES = partial(compressed, "int-quantized", type="int", num_bits=8)
FLOAT4 = {"type": "float", "num_bits": 4}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}

# Each has its settings and its writer. Those of ModelOpt, with no method, go in their own file.
FORMATS = {
    "fp8 block": fp8_blocks(128, 128, fmt="e4m3"),
    "fp8 small block": fp8_blocks(48, 32, "BF16"),
    "fp8 ue8m0": fp8_blocks(32, 64, "F8_E8M0", scale_fmt="ue8m0"),
    "fp8 tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8),
    "fp8 of Mistral": (
        {"quant_method": "fp8", "weight_block_size": None},
        partial(fp8, name="weight_scale_inv", dtype="BF16"),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, partial(fp8, rows=1)),
    "float channel": (FLOAT8(strategy="channel"), partial(fp8, rows=1, dtype="BF16")),
    "float block": (
        FLOAT8(strategy="block", block_structure=[128, 64]),
        partial(fp8, rows=128, columns=64),
    ),
    "int8 channel": (BYTES(strategy="channel"), signed_bytes),
    "int8 with zeros": (
        BYTES(strategy="group", group_size=64, symmetric=False),
        partial(signed_bytes, group=64, symmetric=False),
    ),
    "packed 4": (PACKED(num_bits=4, group_size=32, actorder="weight"), packed),
    "packed 4 with zeros": (
        PACKED(num_bits=4, group_size=128, symmetric=False),
        partial(packed, group=128, symmetric=False),
    ),
    "packed 8 with zeros": (
        PACKED(num_bits=8, strategy="channel", symmetric=False),
        partial(packed, bits=8, group=WHOLE, symmetric=False),
    ),
    "awq": (AWQ, awq),
    "gptq": (GPTQ, gptq),
    "gptq v2": (
        GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "group_size": 64},
        partial(gptq, group=64, symmetric=False, version=2),
    ),
    "gptq 8": (
        GPTQ | {"bits": 8, "group_size": -1, "sym": False, "desc_act": True},
        partial(gptq, bits=8, group=WHOLE, symmetric=False),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", **FLOAT4, group_size=32), mxfp4),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", **FLOAT4, group_size=16, strategy="tensor_group"),
        partial(nvfp4, modelopt=False),
    ),
    "modelopt fp8": ({"quant_algo": "FP8", "exclude_modules": ["lm_head"]}, fp8),
    "modelopt fp8 channel": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, partial(fp8, rows=1)),
    "modelopt fp8 block": (
        {"quant_algo": "FP8_PB_WO", "group_size": 64},
        partial(fp8, rows=64, columns=64),
    ),
    "modelopt nvfp4": (
        {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]},
        partial(nvfp4, modelopt=True),
    ),
}

# What tools quantise: the matrices of a text model's layers, but for the routers.
IN_LAYERS = r"(?!.*(vis|audio|embed|relative|\.gate$|router|_gate$)).*\.\d+\."


def write_settings(folder, settings):
    if "quant_method" not in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))


def quantize(original, folder, settings, writers, edit=None):
    """Writes `folder/stored` and `folder/twin`, and gives them.

    `writers` is one for the usual modules, or else one for each regular expression. The first that
    matches a module counts. `edit` may change the stored tensors and the twin's.
    """
    from safetensors.torch import load_file

    writers = writers if isinstance(writers, dict) else {IN_LAYERS: writers}
    twin = {
        name: t.float().numpy() for name, t in load_file(original / "model.safetensors").items()
    }
    stored = dict(twin)
    for name in [name for name in twin if name.endswith(".weight") and twin[name].ndim == 2]:
        module = name.removesuffix(".weight")
        if writer := next((writers[key] for key in writers if re.match(key, module)), None):
            tensors, twin[name] = writer(stored.pop(name))
            stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    if edit:
        edit(stored, twin)
    for name, tensors, dtype in (("stored", stored, "bfloat16"), ("twin", twin, "float32")):
        shutil.copytree(original, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save_safetensors(folder / name / "model.safetensors", tensors, dtype)
    write_settings(folder / "stored", settings)
    return folder / "stored", folder / "twin"
