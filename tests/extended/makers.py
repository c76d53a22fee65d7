"""Quantises with each format's own library, and decodes with it too.

The libraries go into a folder of their own, without their dependencies, so that they share the
tests' PyTorch. Each writer is as in tests/support/quantized_formats.py.
"""

import importlib
import importlib.util
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import Typed
from tests.support.program import USER_CACHE

FOLDER = USER_CACHE / "makers"
MAKERS = ["compressed-tensors==0.21.0", "autoawq==0.2.9", "gptqmodel==7.7.0"]
MAKERS += ["nvidia-modelopt==0.49.0", "gpt-oss==0.0.9"]
NEEDED = ["accelerate", "device-smi", "logbar", "loguru", "pypcre", "threadpoolctl"]
NEEDED += ["omegaconf", "pulp<4"]
# These import every model and trainer of their packages, which would need many more.
HOLLOW = ["awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models", "modelopt.torch"]
HOLLOW += ["modelopt.torch.quantization", "modelopt.torch.quantization.backends"]


def install():
    stamp = FOLDER / "installed"
    if not stamp.exists() or stamp.read_text() != str(MAKERS + NEEDED):
        shutil.rmtree(FOLDER, ignore_errors=True)
        flags = ["--no-deps", "--no-build-isolation", "--ignore-requires-python", "--no-compile"]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", FOLDER, *flags]
        subprocess.run([*pip, *MAKERS, *NEEDED], check=True)
        stamp.write_text(str(MAKERS + NEEDED))
    sys.path.append(str(FOLDER))
    for name in HOLLOW:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["gptqmodel"].DEBUG_ON = False


def typed(tensor):
    names = {torch.float32: "F32", torch.float16: "F16", torch.float8_e4m3fn: "F8_E4M3"}
    name = (names | {torch.int32: "I32", torch.uint8: "U8"})[tensor.dtype]
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
    return Typed(name, tensor.view(bits).numpy().copy())


def min_max(weights, bits, group):
    """A layer of weights that are on their grid, its scales and its zeros. Some zeros are 0."""
    top = 2**bits - 1
    groups = torch.from_numpy(weights).reshape(len(weights), -1, group).clone()
    groups[::7, 0] = groups[::7, 0].abs() / 2
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    scales = ((groups.amax(-1, keepdim=True) - low) / top).half().float()
    zeros = (-low / scales).round().clamp(0, top)
    rounded = (((groups / scales).round() + zeros).clamp(0, top) - zeros) * scales
    layer = torch.nn.Linear(*weights.shape[::-1], bias=False)
    layer.weight.data = rounded.reshape(weights.shape)
    return layer, scales[..., 0], zeros[..., 0]


def awq(weights):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = min_max(weights, 4, 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
    return {name: typed(each) for name, each in packed.state_dict().items()}, values.T.numpy()


def gptq(weights, bits, version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as formats

    layer, scales, zeros = min_max(weights, bits, 32)
    outputs, inputs = weights.shape
    packed = TorchLinear(bits, 32, False, False, inputs, outputs)
    packed.pack_original(layer, scales, zeros, torch.arange(inputs, dtype=torch.int32) // 32)
    if version == 1:
        settings = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        formats.convert_gptq_v2_to_v1_format_module(packed, settings)
    tensors = {
        name: typed(getattr(packed, name)) for name in ("qweight", "qzeros", "scales", "g_idx")
    }
    if version == 1:
        formats.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
    torch.compiler.set_stance("force_eager")  # Or it compiles for each shape.
    packed.post_init()
    packed.scales = packed.scales.float()
    return tensors, packed.dequantize_weight().T.numpy()


def modelopt_nvfp4(weights):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, factor = NVFP4QTensor.quantize(torch.from_numpy(weights), 16)
    values = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    return {name: typed(each) for name, each in tensors.items()}, values.numpy()


def modelopt_fp8(weights, axis=None, block=None):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    sizes = block and {-1: block, -2: block}
    codes, scale = FP8QTensor.quantize(torch.from_numpy(weights), axis=axis, block_sizes=sizes)
    tensors = {"weight": typed(codes._quantized_data), "weight_scale": typed(scale)}
    return tensors, codes.dequantize(scale=scale, block_sizes=sizes).numpy()


def gpt_oss_values(folder, name):
    from gpt_oss.torch.weights import Checkpoint

    checkpoint = Checkpoint(folder, torch.device("cpu"))
    return checkpoint._get_mxfp4_tensor(f"{name}_blocks", f"{name}_scales", dtype=torch.float32)


def calibrate(module):
    """Sets a layer's scales from its extremes, as LLM Compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = module.quantization_scheme.weights
    weights = module.weight.data
    outputs, inputs = weights.shape
    size = (outputs if settings.strategy == "tensor" else 1, settings.group_size or inputs)
    pool = torch.nn.MaxPool2d(tuple(settings.block_structure or size), ceil_mode=True)
    low, high = -pool(-weights[None])[0], pool(weights[None])[0]
    factor = None
    if hasattr(module, "weight_global_scale"):
        factor = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, settings, factor)
    module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zeros.reshape(module.weight_zero_point.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def compressed_tensors(original, folder, preset, **changes):
    """The library writes `folder/stored`, settings and all, and unpacks that into `folder/twin`."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4 import base as fp4
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    settings = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, settings)
    layers = {n: each for n, each in model.named_modules() if hasattr(each, "quantization_scheme")}
    for layer in layers.values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    twin = load_file(original / "model.safetensors")
    stored = {name: each.contiguous() for name, each in model.state_dict().items()}
    if "lm_head.weight" not in twin:
        del stored["lm_head.weight"]
    # In float32, so that the products are not rounded.
    unpack = partial(fp4.unpack_fp4_from_uint8, dtype=torch.float32)
    for name, layer in layers.items():
        if layer.weight_scale.dtype == torch.bfloat16:
            layer.weight_scale.data = layer.weight_scale.data.float()
        with mock.patch.object(fp4, "unpack_fp4_from_uint8", unpack):
            decompress_module(layer)
        twin[f"{name}.weight"] = layer.weight.data
    twin = {name: each.float().contiguous() for name, each in twin.items()}
    for name, tensors in (("stored", stored), ("twin", twin)):
        shutil.copytree(original, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder / "stored")
    return folder / "stored", folder / "twin"
