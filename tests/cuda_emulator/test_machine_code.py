"""Reads what nvcc made of the kernels, which is as near to a GPU as a machine without one gets."""

import re
from functools import cache
from importlib import metadata

import pytest

from tests.bench import cuda_counts
from tests.support.cuda import needs_module

pytestmark = needs_module

CHIPS = ["sm_80", "sm_90"]
ATTENTION = re.compile(r"prefill_kernel|decode_kernel|spans_kernel")
# sincosf keeps a small table on the stack for huge angles. The kernel runs once a step.
NOT_HOT = re.compile(r"angles_kernel")


def cuobjdump(*flags):
    try:
        return cuda_counts.cuobjdump(*flags)
    except metadata.PackageNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")


def by_kernel(dump, heading):
    """Cuts a dump into the text under each kernel's heading."""
    _, *parts = re.split(heading, dump)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@cache
def machine_code(chip):
    return by_kernel(cuobjdump("-sass", "-arch", chip), r"Function : (\S+)")


def resources(chip):
    return by_kernel(cuobjdump("-res-usage", "-arch", chip), r"Function (\S+):")


def test_every_kernel_has_code_for_both_chips_and_ptx_for_later_ones():
    ptx = set(re.findall(r"\.entry (\w+)", cuobjdump("-ptx")))
    assert {match[0] for name in ptx if (match := ATTENTION.search(name))} == {
        "prefill_kernel",
        "decode_kernel",
        "spans_kernel",
    }
    for chip in CHIPS:
        assert set(resources(chip)) == ptx


def test_every_kernel_has_the_name_that_the_sanitizer_looks_for():
    assert [name for name in resources(CHIPS[0]) if "lockstep" not in name] == []


@pytest.mark.parametrize("chip", CHIPS)
def test_hot_kernels_keep_everything_in_registers(chip):
    local_bytes = {
        name: sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))
        for name, usage in resources(chip).items()
        if not NOT_HOT.search(name)
    }
    assert any(map(ATTENTION.search, local_bytes))
    assert {name: size for name, size in local_bytes.items() if size > 0} == {}


@pytest.mark.parametrize("chip", CHIPS)
def test_attention_uses_tensor_cores_and_asynchronous_copies(chip):
    kernels = machine_code(chip)
    attention = {name: code for name, code in kernels.items() if ATTENTION.search(name)}
    assert attention
    for name, code in attention.items():
        mma = "HMMA.16816.F32.BF16 " if "bfloat16" in name else "HMMA.16816.F32 "
        wanted = [mma, "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS"]
        assert [instruction for instruction in wanted if instruction not in code] == [], name


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("kernel", "load"),
    [
        ("quantized_matmul_kernel", "LDS.128"),
        ("expert_product_kernel", "LDS.128"),
        ("exact_product_kernel", "LDS.128"),
        ("multiply_heads_kernel", "LDSM.16.MT88.4"),
        ("score_keys_kernel", "LDSM.16.M88.4"),
    ],
)
def test_products_use_tensor_cores_and_asynchronous_copies(chip, kernel, load):
    products = {name: code for name, code in machine_code(chip).items() if kernel in name}
    assert products
    for name, code in products.items():
        mma = "HMMA.16816.F32.BF16 " if "bfloat16" in name else "HMMA.16816.F32 "
        wanted = [mma, load, "LDGSTS.E.BYPASS"]
        assert [instruction for instruction in wanted if instruction not in code] == [], name
