import inspect
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.program import BUILD, ROOT


def examples(language):
    manual = (ROOT / "docs" / "operators.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", manual, re.DOTALL)


def test_the_manual_has_a_working_example_of_every_operator(lockstep):
    script = "\n".join(examples("python"))
    exec(script, {})
    operators = [name for name in lockstep.__all__ if name.islower()]
    unused = {name for name in operators if f"lockstep.{name}(" not in script}
    assert unused == {"__version__", "set_num_threads"}


def test_the_manuals_cpp_example_runs_against_the_shared_library(tmp_path):
    (source,) = examples("cpp")
    program, libraries = tmp_path / "example", BUILD / "lib"
    compiler = ["c++", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-xc++", "-", "-o", program]
    compiler += [f"-I{ROOT / folder / 'include'}" for folder in ("core", "kernels")]
    compiler += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-llockstep"]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert subprocess.run([program]).returncode == 0


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        (
            "flash_attn_with_kvcache",
            "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
            "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None "
            "causal=False window_size=(-1, -1) softcap=0.0 rotary_interleaved=True "
            "alibi_slopes=None num_splits=0 return_softmax_lse=False",
        ),
        (
            "flash_attn_varlen_func",
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p=0.0 "
            "softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None "
            "deterministic=False return_attn_probs=False block_table=None",
        ),
    ],
)
def test_signatures_are_flash_attentions(lockstep, name, signature):
    parameters = inspect.signature(getattr(lockstep, name)).parameters.values()
    positional = [p.replace(annotation=p.empty) for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert " ".join(map(str, positional)) == signature


def test_numpy_gives_numpy_without_torch_or_mpi(run_python):
    script = """
import sys, lockstep, numpy as np
q = np.ones((1, 2, 2, 8), np.float16)
q.flags.writeable = False
one = np.int64(1)
out, lse = lockstep.flash_attn_with_kvcache(q, q, q, cache_seqlens=one, return_softmax_lse=True)
print(type(out).__name__, out.dtype, lse.dtype, (out == 1).all(), "torch" in sys.modules)
print(any(name in open("/proc/self/maps").read() for name in ("libmpi", "libcublas")))
"""
    assert run_python(script).split() == ["ndarray", "float16", "float32", "True", "False", "False"]


def test_torch_habits_work(lockstep, torch):
    """Weights that want gradients, lengths that are tensors, and inference mode."""
    q = torch.ones(3, 2, 8, requires_grad=True) * 2
    starts = torch.tensor([0, 1, 3], dtype=torch.int32)
    with torch.inference_mode():
        out = lockstep.flash_attn_varlen_func(q, q, q, starts, starts, starts.diff().max(), 2)
    assert torch.equal(out, q)


def test_empty_tensors(lockstep):
    q, none = np.ones((2, 1, 2, 8), np.float32), np.ones((2, 0, 2, 8), np.float32)
    assert lockstep.flash_attn_with_kvcache(q[:0], q, q).shape == (0, 1, 2, 8)
    assert not lockstep.flash_attn_with_kvcache(q, none, none).any()
    cache = np.zeros_like(q)
    assert lockstep.flash_attn_with_kvcache(none, cache, cache, q, q, cache_seqlens=0).size == 0
    assert cache.all()
    zero = np.zeros(1, np.int32)
    assert lockstep.flash_attn_varlen_func(*[none[0]] * 3, zero, zero, 0, 0).shape == (0, 2, 8)


def test_threads_share_the_operators_and_get_the_same_bits(lockstep):
    q = np.random.default_rng(0).standard_normal((1, 300, 4, 32), np.float32)
    lockstep.set_num_threads(1)
    alone = lockstep.flash_attn_with_kvcache(q, q, q)
    lockstep.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: lockstep.flash_attn_with_kvcache(q, q, q), range(16)))
    lockstep.set_num_threads(0)
    assert all(np.array_equal(result, alone) for result in results)


def test_a_forked_child_can_use_the_operators_and_exit(run_python):
    script = """
import os, warnings, lockstep, numpy as np
warnings.simplefilter("ignore")
lockstep.set_num_threads(3)
q = np.ones((1, 300, 4, 32), np.float32)
lockstep.flash_attn_with_kvcache(q, q, q)
if os.fork():
    print(os.wait()[1])
else:
    print(np.allclose(lockstep.flash_attn_with_kvcache(q, q, q), 1))
"""
    assert run_python(script).split() == ["True", "0"]


@pytest.mark.parametrize("options", ["causal=True", "num_splits=128"])
def test_memory_does_not_grow_with_queries_times_keys(run_python, options):
    tokens = 8192
    script = f"""
import re, lockstep, numpy as np
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
lockstep.set_num_threads(2)
q = np.ones((1, {tokens}, 1, 16), np.float32)
before = peak()
lockstep.flash_attn_with_kvcache(q, q, q, {options})
print(peak() - before)
"""
    assert int(run_python(script)) < tokens * tokens / 4  # A sixteenth of the float32 scores.
