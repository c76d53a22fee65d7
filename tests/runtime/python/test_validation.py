"""Each row spoils a good call in one way. The error must name the argument, and write nothing."""

import inspect

import numpy as np
import pytest

B, SQ, H, HK, D, PAGE, BLOCKS = 2, 3, 4, 2, 8, 4, 6
NAN, INF = float("nan"), float("inf")


def real(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def frozen(*shape):
    array = real(*shape)
    array.flags.writeable = False
    return array


def overlapping(*shape):
    return np.lib.stride_tricks.as_strided(real(*shape), strides=(0, *real(*shape).strides[1:]))


def misaligned(*shape):
    return np.frombuffer(bytearray(4 * int(np.prod(shape)) + 1), np.float32, offset=1).reshape(
        shape
    )


def good_calls():
    table = ints([[0, 1, 2], [3, 4, -1]])
    pools = {"key_cache": real(BLOCKS, HK, PAGE, D), "value_cache": real(BLOCKS, HK, PAGE, D)}
    step = {"q": real(B, SQ, H, D), "k": real(B, SQ, HK, D), "v": real(B, SQ, HK, D)}
    decode = {"output": real(B, H, D), "query": real(B, H, D), **pools, "num_kv_heads": HK}
    decode |= {"scale": 1.0, "block_tables": table, "seq_lens": ints([12, 5])}
    decode |= {"block_size": PAGE, "max_seq_len": 12}
    states = {"exp_sums": real(B, H, 2), "max_logits": real(B, H, 2)}
    states |= {"tmp_output": real(B, H, 2, D)}
    caches = {"k_cache": real(BLOCKS, PAGE, HK, D), "v_cache": real(BLOCKS, PAGE, HK, D)}
    rotary = {"rotary_cos": real(11, D // 2), "rotary_sin": real(11, D // 2)}
    packed = {"q": real(5, H, D), "k": real(7, HK, D), "v": real(7, HK, D)}
    packed |= {"cu_seqlens_q": ints([0, 2, 5]), "cu_seqlens_k": ints([0, 4, 7])}
    packed |= {"max_seqlen_q": 3, "max_seqlen_k": 4}
    tokens = {"key": real(3, HK, D), "value": real(3, HK, D), "slot_mapping": ints([0, -1, 23])}
    layers = {"key_caches": [pools["key_cache"]], "value_caches": [pools["value_cache"]]}
    pairs = {"block_mapping": ints([[0, 1], [5, 2]])}
    halves = {"out_a": real(B, SQ, H, D), "lse_a": real(B, H, SQ)}
    halves |= {"out_b": real(B, SQ, H, D), "lse_b": real(B, H, SQ)}
    lens = ints([8, 2])
    return {
        "flash_attn_with_kvcache": step
        | caches
        | rotary
        | {"cache_seqlens": lens, "block_table": table},
        "flash_attn_varlen_func": packed,
        "paged_attention_v1": decode,
        "paged_attention_v2": decode | states,
        "paged_attention": step | pools | {"seq_positions": lens, "block_tables": table},
        "reshape_and_cache": tokens | pools,
        "copy_blocks": layers | pairs,
        "swap_blocks": {"src": pools["key_cache"], "dst": real(3, HK, PAGE, D)} | pairs,
        "merge_attention_states": halves,
    }


UNPAGED = {"block_table": None, "cache_seqlens": ints([1, 0])}
BYTES = np.zeros((BLOCKS, HK, PAGE, D), np.uint8)
SPARSE = {"blocksparse_vert_stride": 2}
CACHE = (BLOCKS, PAGE, HK, D)

# The spoilt argument, its value, how the message goes on, and any other changes to the call.
RULES = {
    "flash_attn_with_kvcache": [
        ("q", [1.0], "must be a tensor"),
        ("q", real(B, H, D), r"has shape \[2, 4, 8\], but must be \[B, Sq, H, D\]"),
        ("q", real(B, SQ, H, D, dtype=np.float64), "is float64"),
        ("q", real(B, SQ, H, D, dtype=np.int16), "has a type that no operator takes"),
        ("q", real(B, SQ, H, 257), "has a head size of 257"),
        ("q", real(B, SQ, H, 0), "has a head size of 0"),
        ("q", real(B, SQ, 0, D), "has no heads"),
        ("q", real(B, SQ, 3, D), "has 3 heads, but must have a multiple of the 2"),
        ("q", real(B, SQ, H, 2 * D)[..., ::2], ".* last dimension must be contiguous"),
        ("q", real(B, SQ, H, D)[::-1], ".* none may be negative"),
        ("q", misaligned(B, SQ, H, D), "is not aligned"),
        ("k_cache", None, "must be a tensor"),
        ("k_cache", real(BLOCKS, PAGE, HK, 4), "has shape"),
        ("k_cache", real(*CACHE, dtype=np.float16), "is float16"),
        ("k_cache", np.zeros(CACHE, np.uint8), "holds bytes"),
        ("k_cache", real(*CACHE), "is float32, but kv_cache_dtype", {"kv_cache_dtype": "fp8"}),
        ("k_cache", frozen(*CACHE), "is written, but is read-only"),
        ("k_cache", overlapping(*CACHE), ".* overlap"),
        ("k_cache", real(6, 0, HK, D), "has blocks of 0", {"v_cache": real(6, 0, HK, D)}),
        ("k_cache", real(1, 9, HK, D), "has 1 rows", UNPAGED | {"v_cache": real(1, 9, HK, D)}),
        ("v_cache", real(5, PAGE, HK, D), "has shape"),
        ("v_cache", real(*CACHE, dtype=np.float16), "is float16"),
        ("k", None, "is missing"),
        ("k", real(B, SQ, H, D), "has shape"),
        ("k", real(B, SQ, HK, D, dtype=np.float16), "is float16"),
        ("v", None, "is missing"),
        ("v", real(B, 1, HK, D), "has shape"),
        ("rotary_cos", real(11, 4), "turns new keys", {"k": None, "v": None}),
        ("rotary_cos", real(11, 5), "turns 10 dimensions", {"rotary_sin": real(11, 5)}),
        ("rotary_cos", real(11, 4, dtype=np.float16), "is float16"),
        ("rotary_sin", None, "is missing"),
        ("rotary_sin", real(12, 4), "has shape"),
        ("rotary_sin", real(11, 4, dtype=np.float16), "is float16"),
        ("cache_seqlens", None, "says where k and v go"),
        ("cache_seqlens", -1, "is -1"),
        ("cache_seqlens", 9, "is 9, .* rotary_cos allows at most 8"),
        ("cache_seqlens", 2, "is 2, .* k_cache allows at most 1", {"block_table": None}),
        ("cache_seqlens", 2**31, "is 2147483648"),
        ("cache_seqlens", 1.5, "must be a tensor"),
        ("cache_seqlens", ints([1]), "has shape"),
        ("cache_seqlens", ints([1, 1], np.int64), "is int64"),
        ("cache_seqlens", ints([1, -1]), r"\[1\] is -1"),
        ("cache_seqlens", ints([10, 1]), r"\[0\] is 10, but block_table"),
        ("cache_seqlens", ints([9, 1]), r"\[0\] is 9, but rotary_cos"),
        ("cache_seqlens", ints([1, 2]), r"\[1\] is 2, but k_cache", {"block_table": None}),
        ("cache_batch_idx", ints([0, 1]), "cannot go with block_table"),
        ("cache_batch_idx", ints([0, 6]), r"\[1\] is 6", UNPAGED),
        ("cache_batch_idx", ints([0]), "has shape", UNPAGED),
        ("cache_leftpad", ints([0, -1]), r"\[1\] is -1"),
        ("cache_leftpad", ints([12, 0]), r"\[0\] is 12"),
        ("block_table", ints([[0, 1, 2]]), "has shape"),
        ("block_table", ints([[0, 1, 2], [3, 4, 5]], np.int64), "is int64"),
        ("block_table", ints([[0, 1, 2], [3, 6, 5]]), r"\[1, 1\] is 6"),
        ("block_table", ints([[-1, 1, 2], [3, 4, 5]]), r"\[0, 0\] is -1"),
        ("softmax_scale", NAN, "is nan"),
        ("softmax_scale", "1", "must be a number"),
        ("softcap", -1.0, "is -1"),
        ("softcap", INF, "is inf"),
        ("window_size", (-2, 0), r"is \(-2, 0\)"),
        ("window_size", 5, "must be a pair"),
        ("window_size", ints([1, 2, 3]), "must be a pair"),
        ("window_size", real(2), "must be an integer"),
        ("causal", ints([0, 0]), "must be one value"),
        ("alibi_slopes", real(3), "has shape"),
        ("alibi_slopes", real(3, H), "has shape"),
        ("alibi_slopes", real(H, dtype=np.float16), "is float16"),
        ("relative_bias", real(H, 4), "has 4 entries a head"),
        ("relative_bias", real(H, 6)[:, :5], "must be contiguous"),
        ("num_splits", -1, "is -1"),
        ("num_splits", 1.0, "must be an integer"),
        ("kv_cache_dtype", "int8", "is 'int8'"),
        ("kv_cache_dtype", None, "must be a string"),
        ("k_scale", 0.0, "is 0"),
        ("v_scale", INF, "is inf"),
    ],
    "flash_attn_varlen_func": [
        ("q", real(1, 5, H, D), "has shape"),
        ("k", real(1, 7, HK, D), "has shape"),
        ("k", real(7, HK, D), "has shape", {"block_table": ints([[0], [1]])}),
        ("v", real(6, HK, D), "has shape"),
        ("dropout_p", 0.1, "is 0.1"),
        ("cu_seqlens_q", ints([0]), "has 1 entries"),
        ("cu_seqlens_q", ints([0, 2, 5], np.int64), "is int64"),
        ("cu_seqlens_q", ints([1, 2, 5]), r"\[0\] is 1"),
        ("cu_seqlens_q", ints([0, 2, 4]), r"\[2\] is 4"),
        ("cu_seqlens_q", ints([0, 3, 6]), r"\[2\] is 6"),
        ("cu_seqlens_q", ints([0, 1, 5]), r"\[2\] is 5, but max_seqlen_q"),
        ("cu_seqlens_k", ints([0, 7]), "has shape"),
        ("cu_seqlens_k", ints([0, 4, 3]), r"\[2\] is 3"),
        ("cu_seqlens_k", ints([0, 4, 8]), r"\[2\] is 8, but k"),
        ("cu_seqlens_k", ints([0, 5, 7]), r"\[1\] is 5, but max_seqlen_k"),
        ("max_seqlen_q", -1, "is -1"),
        ("max_seqlen_k", -1, "is -1"),
    ],
    "paged_attention_v1": [
        ("output", real(B, H, 4), "has shape"),
        ("output", real(B, H, D, dtype=np.float16), "is float16"),
        ("output", frozen(B, H, D), "is written"),
        ("output", overlapping(B, H, D), ".* overlap"),
        ("query", real(B, 1, H, D), "has shape"),
        ("key_cache", BYTES, "holds bytes"),
        ("value_cache", real(*CACHE), "has shape"),
        ("num_kv_heads", 4, "is 4"),
        ("block_size", 16, "is 16"),
        ("scale", INF, "is inf"),
        ("max_seq_len", -1, "is -1"),
        ("seq_lens", ints([12, 5]), r"\[0\] is 12, but max_seq_len", {"max_seq_len": 11}),
        ("seq_lens", ints([13, 5]), r"\[0\] is 13, but block_tables", {"max_seq_len": 99}),
        ("seq_lens", ints([1, -5]), r"\[1\] is -5"),
        ("block_tables", ints([[0, 1, 9], [3, 4, 5]]), r"\[0, 2\] is 9"),
        ("tp_rank", -1, "is -1"),
        ("tp_rank", 2**30, "has .* heads"),
        ("blocksparse_vert_stride", -1, "is -1"),
        ("blocksparse_block_size", 0, "is 0", SPARSE),
        ("blocksparse_local_blocks", -1, "is -1", SPARSE),
        ("blocksparse_head_sliding_step", -(2**31), "has .* blocks", SPARSE),
    ],
    "paged_attention_v2": [
        ("exp_sums", real(B, H, 2), "has 2 parts, .* needs 3", {"max_seq_len": 1025}),
        ("exp_sums", real(B, H, 2, dtype=np.float16), "is float16"),
        ("max_logits", real(B, H, 3), "has shape"),
        ("max_logits", real(B, H, 3)[..., :2], "must be contiguous"),
        ("tmp_output", real(B, H, 2, 4), "has shape"),
        ("tmp_output", real(B, H, 2, D, dtype=np.float16), "is float16"),
        ("seq_lens", ints([1, 13]), r"\[1\] is 13"),
    ],
    "paged_attention": [
        ("k", real(B, 1, HK, D), "has shape"),
        ("v", None, "is missing"),
        ("value_cache", frozen(BLOCKS, HK, PAGE, D), "is written"),
        ("seq_positions", real(B), "is float32"),
        ("seq_positions", ints([0, -1]), r"\[1\] is -1"),
        ("seq_positions", ints([0, 2**40], np.int64), r"\[1\] is 1099511627776"),
        ("seq_positions", ints([8, 2]), r"\[0\] is 8, but mask", {"mask": real(1, SQ, 10)}),
        ("block_tables", ints([[0, 1, 2], [3, 6, 5]]), r"\[1, 1\] is 6"),
        ("query_lens", ints([3, 4]), r"\[1\] is 4"),
        ("query_lens", ints([-1, 3]), r"\[0\] is -1"),
        ("mask", real(3, SQ, 12), "has shape"),
        ("mask", real(B, 1, 12), "has shape"),
        ("mask", real(B, SQ, 12, dtype=np.float64), "is float64"),
        ("partition_len", 6, "is 6, but must be a multiple"),
        ("partition_len", -4, "is -4"),
    ],
    "reshape_and_cache": [
        ("key", real(3, H, D), "has shape"),
        ("value", real(2, HK, D), "has shape"),
        ("value", real(3, HK, D, dtype=np.float16), "is float16"),
        ("slot_mapping", ints([0, 1]), "has shape"),
        ("slot_mapping", ints([0, 1, 24], np.int64), r"\[2\] is 24"),
    ],
    "copy_blocks": [
        ("key_caches", BYTES, "must be a list"),
        ("key_caches", [real(BLOCKS, D)], "has shape"),
        ("value_caches", [], "has 0 layers"),
        ("block_mapping", ints([0, 1]), "has shape"),
        ("block_mapping", real(1, 2), "is float32"),
        ("block_mapping", ints([[0, 1], [2, 6]]), r"\[1, 1\] is 6"),
        ("block_mapping", ints([[0, 1], [-1, 2]]), r"\[1, 0\] is -1"),
    ],
    "swap_blocks": [
        ("dst", real(*CACHE), "has shape"),
        ("dst", BYTES, "is uint8"),
        ("block_mapping", ints([[0, 1], [5, 3]]), r"\[1, 1\] is 3, but dst"),
        ("block_mapping", ints([[0, 1], [6, 2]]), r"\[1, 0\] is 6, but src"),
    ],
    "merge_attention_states": [
        ("out_a", real(H, D), "has shape"),
        ("lse_a", real(B, SQ, H), "has shape"),
        ("out_b", real(B, SQ, H, D, dtype=np.float16), "is float16"),
        ("lse_b", real(B, H, SQ, dtype=np.float16), "is float16"),
    ],
}


def contents(arguments):
    listed = [value if isinstance(value, list) else [value] for value in arguments.values()]
    return [x.tobytes() for values in listed for x in values if isinstance(x, np.ndarray)]


@pytest.mark.parametrize("operator", RULES)
def test_the_unspoilt_call_runs(lockstep, operator):
    arguments = good_calls()[operator]
    before = contents(arguments)
    result = getattr(lockstep, operator)(**arguments)
    assert result is not None or contents(arguments) != before


@pytest.mark.parametrize(
    ("operator", "rule"),
    [
        pytest.param(operator, rule, id=f"{operator}-{rule[0]}-{n}")
        for operator, rules in RULES.items()
        for n, rule in enumerate(rules)
    ],
)
def test_a_bad_call_names_the_argument_and_writes_nothing(lockstep, operator, rule):
    name, value, message, *others = rule
    arguments = good_calls()[operator] | {name: value} | dict(*others)
    before = contents(arguments)
    with pytest.raises((ValueError, TypeError), match=f"^{name} ?{message}"):
        getattr(lockstep, operator)(**arguments)
    assert contents(arguments) == before


TAKE_NO_NUMBERS = {"copy_blocks", "swap_blocks", "merge_attention_states"}
PLAIN_TYPES = (int, float, bool, float | None, tuple[int, int])
# Values that change the result. The other numbers keep those of the good call, or their defaults.
TELLING = {"window_size": (2, 0), "softcap": 0.5, "softmax_scale": 0.25, "scale": 0.25}


@pytest.mark.parametrize("holder", ["tensor", "row", "array", "scalar", "items"])
@pytest.mark.parametrize("operator", sorted(good_calls().keys() - TAKE_NO_NUMBERS))
def test_numbers_and_pairs_may_be_held_in_tensors(lockstep, torch, operator, holder):
    def held(value):
        if isinstance(value, tuple) and holder in ("scalar", "items"):
            return tuple(map(held, value))
        return {
            "tensor": torch.tensor,
            "items": torch.tensor,
            "row": lambda value: torch.tensor(value).reshape(-1),
            "array": lambda value: np.array(value, ndmin=1),
            "scalar": lambda value: np.array(value)[()],
        }[holder](value)

    function = getattr(lockstep, operator)
    parameters = inspect.signature(function).parameters.values()
    known = good_calls()[operator] | TELLING
    numbers = {
        p.name: known.get(p.name, p.default) for p in parameters if p.annotation in PLAIN_TYPES
    }

    def outcome(numbers):
        arguments = good_calls()[operator]
        return function(**arguments | numbers), arguments

    np.testing.assert_equal(
        outcome({name: held(value) for name, value in numbers.items()}), outcome(numbers)
    )


def test_a_bad_thread_count_is_refused(lockstep):
    with pytest.raises(ValueError, match="threads is -1"):
        lockstep.set_num_threads(-1)
