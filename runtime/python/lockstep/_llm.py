"""Offline generation, shaped like vLLM's."""

import json
import os
import random
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, cast

from lockstep._arrays import as_host_float32
from lockstep._chat import Conversation, Json, Tokenizer, chat_fields
from lockstep._controls import Controls
from lockstep._core import Engine
from lockstep._job import Job
from lockstep._progress import bars
from lockstep.inputs import PromptType
from lockstep.lora import LoRARequest, lora_fields
from lockstep.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from lockstep.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None

# vLLM's flags that change no answer here.
_IGNORED = {
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_log_requests",
    "enable_prompt_embeds",
    "fully_sharded_loras",
    "max_cpu_loras",
    "swap_space",
    "trust_remote_code",
}
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "prompt_embeds"}


class LLM(Controls):
    """A loaded model. The flags are the command line's, and None leaves one to the engine.

    Threads may share it, and their requests then share steps.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        tokenizer_revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_overrides: Json | None = None,
        load_format: str = "auto",
        skip_tokenizer_init: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        generation_config: str | os.PathLike[str] = "auto",
        override_generation_config: Json | None = None,
        logprobs_mode: str = "raw_logprobs",
        seed: int | None = 0,
        job: Job | None = None,
        tensor_parallel_size: int | None = None,
        pipeline_parallel_size: int = 1,
        device: str = "auto",
        threads: int | None = None,
        enforce_eager: bool = False,
        deterministic: bool = False,
        step_timeout: float | None = None,
        dtype: object = "auto",
        kv_cache_dtype: str = "auto",
        quantization: str | None = None,
        block_size: int | None = None,
        num_gpu_blocks_override: int | None = None,
        num_blocks: int | None = None,
        gpu_memory_utilization: float = 0.9,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool | None = None,
        kv_offloading_size: float | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        kv_events_config: Json | None = None,
        scheduling_policy: str = "fcfs",
        speculative_config: Json | None = None,
        enable_lora: bool = False,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        served_model_name: str | None = None,
        metrics_prefix: str = "lockstep_",
        enable_sleep_mode: bool = False,
        enable_return_routed_experts: bool = False,
        **ignored: object,
    ) -> None:
        flags: dict[str, object] = dict(locals())
        del flags["self"]
        if unknown := sorted(ignored.keys() - _IGNORED):
            raise TypeError(f"LLM does not support {', '.join(unknown)}; leave it out")
        flags["model"] = os.fspath(model)
        if job is not None and not isinstance(job, Job):
            raise TypeError("job must be a lockstep.Job")
        flags["job"] = job and job._joined
        flags["tokenizer"] = tokenizer and os.fspath(tokenizer)
        flags["download_dir"] = download_dir and os.fspath(download_dir)
        flags["generation_config"] = os.fspath(generation_config)
        for name in (
            "hf_overrides",
            "override_generation_config",
            "kv_events_config",
            "speculative_config",
        ):
            flags[name] = json.dumps(flags[name]) if flags[name] else None
        flags["dtype"] = str(dtype).removeprefix("torch.")
        flags["num_gpu_blocks_override"] = num_gpu_blocks_override or num_blocks
        flags["enable_prefix_caching"] = enable_prefix_caching is None or enable_prefix_caching
        with ExitStack() as stack:
            if isinstance(chat_template, str) and "{" in chat_template:
                file = stack.enter_context(tempfile.NamedTemporaryFile("w", encoding="utf-8"))
                print(chat_template, end="", file=file, flush=True)
                chat_template = file.name
            flags["chat_template"] = chat_template and os.fspath(chat_template)
            self._engine = Engine(flags, stack.enter_context(bars(True, unit="B", unit_scale=True)))
        self._has_tokenizer = not skip_tokenizer_init
        self._defaults = self._engine.default_sampling()
        self._seeds = random.Random(seed)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Completes all the prompts together, and gives their outputs in the same order."""
        listed = [prompts] if isinstance(prompts, (str, Mapping)) else prompts
        inputs = [prompt_fields(prompt) for prompt in listed]
        return self._run(_with_loras(inputs, lora_request), sampling_params, priority, use_tqdm)

    def follow(self) -> None:
        """On a job's ranks other than 0: computes until rank 0's LLM is deleted.

        Raises RuntimeError if a rank fails.
        """
        # The main thread must stay in Python, where Ctrl-C reaches it.
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                self._engine.follow()
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=work, name="lockstep-follow", daemon=True)
        thread.start()
        thread.join()
        outcome.result()

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """Answers a conversation, or a list of them. Messages and tools are as OpenAI's."""
        several = bool(messages) and isinstance(messages[0], (list, tuple))
        inputs = [
            chat_fields(
                conversation,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            for conversation in cast(Sequence[Conversation], messages if several else [messages])
        ]
        return self._run(_with_loras(inputs, lora_request), sampling_params, None, use_tqdm)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Loads an adapter now, as a request would. False if it was loaded already."""
        fields = lora_fields(lora_request)
        loaded = (fields["lora_name"], fields["lora_int_id"], fields["lora_path"])
        if loaded in self._engine.loras() and not lora_request.load_inplace:
            return False
        self._engine.load_lora({**fields, "load_inplace": True})
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Unloads the adapters of this id, if there are any. Their requests still finish."""
        names = [name for name, number, _ in self._engine.loras() if number == lora_id]
        for name in names:
            self._engine.unload_lora({"lora_name": name})
        return bool(names)

    def list_loras(self) -> set[int]:
        """The ids of the adapters that are loaded."""
        return {number for _, number, _ in self._engine.loras()}

    def export_cache(self, prompt: PromptType, *, lora_request: LoRARequest | None = None) -> bytes:
        """What the prefix cache holds of a prompt, as a safetensors file."""
        return self._engine.export_cache(self._lookup(prompt, lora_request))

    def import_cache(
        self,
        cache: bytes,
        *,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> int:
        """Puts an export in the prefix cache, and gives its number of tokens."""
        if not isinstance(cache, (bytes, bytearray, memoryview)):
            raise TypeError("cache must be the bytes that export_cache gave")
        owner = self._lookup({"prompt_token_ids": [], "cache_salt": cache_salt}, lora_request)
        return self._engine.import_cache(bytes(cache), owner)

    def get_default_sampling_params(self) -> SamplingParams:
        """With the settings of the model's `generation_config.json`."""
        return SamplingParams(**self._defaults)

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine)

    def metrics(self) -> str:
        """All metrics, in Prometheus's text format."""
        return self._engine.metrics()

    def _run(
        self,
        inputs: list[dict[str, object]],
        sampling_params: Params,
        priority: Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if self.is_sleeping():
            raise RuntimeError("this LLM is asleep; call wake_up first")
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = _one_each(sampling_params, len(inputs))
        priorities = [0] * len(inputs) if priority is None else priority
        if len(priorities) != len(inputs):
            raise ValueError(f"there are {len(inputs)} prompts, but priority has {len(priorities)}")
        requests = [
            self._request(fields, each, rank)
            for fields, each, rank in zip(inputs, params, priorities, strict=True)
        ]
        with bars(use_tqdm) as show:
            answers = self._engine.generate(
                requests, lambda done: show("Processed prompts", done, len(requests))
            )
        return [
            self._request_output(request, each, *answer)
            for request, each, answer in zip(requests, params, answers, strict=True)
        ]

    def _request(
        self, fields: dict[str, object], params: SamplingParams, priority: int
    ) -> dict[str, object]:
        return {**params._fields(), **fields, "seed": self._seed_for(params), "priority": priority}

    def _lookup(self, prompt: object, lora: LoRARequest | None) -> dict[str, object]:
        """A request that only names a cache, and takes no seed from the others."""
        return self._request(prompt_fields(prompt) | lora_fields(lora), SamplingParams(seed=0), 0)

    def _seed_for(self, params: SamplingParams) -> int:
        if params.seed is None or params.seed == -1:
            return self._seeds.getrandbits(64)
        return params.seed % 2**64 if isinstance(params.seed, int) else params.seed

    def _request_output(
        self,
        request: dict[str, Any],
        params: SamplingParams,
        prompt_tokens: list[int],
        choices: list[dict[str, Any]],
    ) -> RequestOutput:
        first, prompt = choices[0], request.get("prompt")
        if "messages" in request:
            prompt = self.get_tokenizer().decode(prompt_tokens)
        scored = params.prompt_logprobs is not None
        return RequestOutput(
            request_id=str(first["request"] - 1),
            prompt=prompt,
            prompt_token_ids=prompt_tokens or None,
            prompt_logprobs=[None, *self._named(first["prompt_logprobs"], params)]
            if scored
            else None,
            outputs=[self._completion(choice, params) for choice in choices],
            num_cached_tokens=first["cached_tokens"],
        )

    def _completion(self, choice: dict[str, Any], params: SamplingParams) -> CompletionOutput:
        text, stop = choice["text"], choice.get("stop_reason")
        scored = params.logprobs is not None
        return CompletionOutput(
            index=choice["choice"],
            text=text if params.detokenize else "",
            token_ids=choice["tokens"],
            cumulative_logprob=sum(each[0][1] for each in choice["logprobs"]) if scored else None,
            logprobs=self._named(choice["logprobs"], params) if scored else None,
            finish_reason=choice["finish_reason"] or None,
            stop_reason=stop,
            content=choice.get("content"),
            reasoning=choice.get("reasoning") or None,
            tool_calls=[ToolCall(*call) for call in choice.get("tool_calls", ())],
            routed_experts=self._routed_experts(choice),
        )

    def _routed_experts(self, choice: dict[str, Any]) -> Any:
        if not choice["finish_reason"]:
            return None
        layers, per_token, experts = self._engine.route_shape()
        if not layers:
            return None
        import numpy  # Nothing else needs it.

        flat = numpy.frombuffer(choice.get("routed_experts", b""), numpy.uint16)
        return flat.astype("uint8" if experts <= 256 else "uint16").reshape(-1, layers, per_token)

    def _named(
        self, positions: list[list[tuple[int, float, int]]], params: SamplingParams
    ) -> list[dict[int, Logprob]]:
        named = params.detokenize and self._has_tokenizer
        return [
            {
                token: Logprob(logprob, rank, self._engine.token_text(token) if named else None)
                for token, logprob, rank in entries
            }
            for entries in positions
        ]


def _one_each(given: SamplingParams | Sequence[SamplingParams], count: int) -> list[SamplingParams]:
    params = list(given) if isinstance(given, Sequence) else [given] * count
    if not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be a SamplingParams or a list of them")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts, but sampling_params has {len(params)}")
    return params


def _with_loras(inputs: list[dict[str, object]], given: Loras) -> list[dict[str, object]]:
    loras = given if isinstance(given, (list, tuple)) else [given] * len(inputs)
    if len(loras) != len(inputs):
        raise ValueError(f"there are {len(inputs)} prompts, but lora_request has {len(loras)}")
    return [fields | lora_fields(lora) for fields, lora in zip(inputs, loras, strict=True)]


def prompt_fields(prompt: object) -> dict[str, object]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not prompt.keys() & _PROMPT_KEYS:
        raise TypeError(
            "a prompt must be a string, or a dict with prompt, prompt_token_ids or prompt_embeds"
        )
    if unknown := sorted(prompt.keys() - _PROMPT_KEYS - {"cache_salt"}):
        raise ValueError(f"a prompt does not support {', '.join(unknown)}; leave it out")
    return {**prompt, "prompt_embeds": as_host_float32(prompt.get("prompt_embeds"))}
