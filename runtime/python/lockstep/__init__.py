"""Language models and attention operators, on the CPU and on CUDA."""

from lockstep._async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
from lockstep._cache import copy_blocks, merge_attention_states, reshape_and_cache, swap_blocks
from lockstep._core import __version__
from lockstep._dispatch import check_indices, set_num_threads
from lockstep._flash import flash_attn_varlen_func, flash_attn_with_kvcache
from lockstep._job import Job
from lockstep._llm import LLM
from lockstep._paged import paged_attention, paged_attention_v1, paged_attention_v2
from lockstep.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from lockstep.lora import LoRARequest
from lockstep.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from lockstep.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbedsPrompt",
    "Job",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "__version__",
    "check_indices",
    "copy_blocks",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "merge_attention_states",
    "paged_attention",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "set_num_threads",
    "swap_blocks",
]
