"""Sends a call to the context of its device."""

import os
from collections.abc import Callable

from lockstep._arrays import HOST, Tensor, current_stream, device_of, export, number, pair, shape_of
from lockstep._core import Context

_contexts: dict[int, Context] = {}
_threads = 0
_NUMBERS = """
    block_size blocksparse_block_size blocksparse_head_sliding_step blocksparse_local_blocks
    blocksparse_vert_stride causal dropout_p k_scale max_seq_len max_seqlen_k max_seqlen_q
    num_kv_heads num_splits partition_len rotary_interleaved scale softcap softmax_scale tp_rank
    v_scale
"""
# These arguments are plain values, even when a tensor holds them.
_READERS = {"window_size": pair, **dict.fromkeys(_NUMBERS.split(), number)}


def run(
    operator: Callable[[Context, int, dict[str, object]], None],
    leading: object,
    arguments: dict[str, object],
) -> None:
    """Runs an operator where the tensor `leading` is, on its library's current stream."""
    device = device_of(leading)
    context = _contexts.get(device) or _contexts.setdefault(device, Context(device, _threads))
    exported = {name: _READERS.get(name, export)(name, value) for name, value in arguments.items()}
    operator(context, current_stream(leading, device), exported)


def set_num_threads(threads: int) -> None:
    """Sets how many threads the CPU operators use. 0, the default, is every usable core."""
    global _threads
    _contexts[HOST] = Context(HOST, threads)
    _threads = threads


def check_indices(tensor: Tensor) -> None:
    """Raises the error of the first call on this tensor's GPU that had an index out of range.

    On a GPU indices are checked by a kernel, so such a call returns normally, having changed no
    cache. This waits for the current stream, and lowers the flag. On the CPU the call raises.
    """
    shape_of("tensor", tensor)
    run(Context.check_indices, tensor, {})


def _abandon_contexts() -> None:
    """A child has none of its parent's threads, so it can neither use nor stop them."""
    for context in _contexts.values():
        context.abandon()
    _contexts.clear()


os.register_at_fork(after_in_child=_abandon_contexts)
