"""Streaming generation for asyncio, shaped like vLLM's."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from lockstep._chat import Conversation, Json, Tokenizer, chat_fields
from lockstep._controls import AsyncControls
from lockstep._core import Stream
from lockstep._llm import LLM, prompt_fields
from lockstep._streams import open_stream
from lockstep.inputs import PromptType
from lockstep.lora import LoRARequest, lora_fields
from lockstep.outputs import CompletionOutput, RequestOutput
from lockstep.sampling_params import RequestOutputKind, SamplingParams


class AsyncEngineArgs(SimpleNamespace):
    """The arguments of `LLM`, as attributes."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        super().__init__(model=model, **flags)


class AsyncLLM(AsyncControls):
    """A loaded model whose answers come as they are written. The flags are those of `LLM`."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        self._llm: LLM | None = LLM(model, **flags)
        self._streams: dict[str, Stream] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams one prompt's outputs. Cancelling or closing the stream aborts the request."""
        fields = prompt_fields(prompt) | lora_fields(lora_request)
        return self._stream(fields, sampling_params, request_id, priority)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Json | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """As `generate`, for one conversation."""
        fields = chat_fields(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._stream(
            fields | lora_fields(lora_request), sampling_params, request_id, priority
        )

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their streams end with the finish reason "abort". Unknown ids are ignored."""
        self._abort([request_id] if isinstance(request_id, str) else request_id)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self._running().add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self._running().remove_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return self._running().list_loras()

    async def export_cache(
        self, prompt: PromptType, *, lora_request: LoRARequest | None = None
    ) -> bytes:
        export = self._running().export_cache
        return await asyncio.to_thread(export, prompt, lora_request=lora_request)

    async def import_cache(
        self,
        cache: bytes,
        *,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> int:
        put = self._running().import_cache
        return await asyncio.to_thread(put, cache, cache_salt=cache_salt, lora_request=lora_request)

    def shutdown(self) -> None:
        """Aborts every request. The model is freed once their streams have ended."""
        self._abort(list(self._streams))
        self._llm = None

    def get_default_sampling_params(self) -> SamplingParams:
        return self._running().get_default_sampling_params()

    def get_tokenizer(self) -> Tokenizer:
        return self._running().get_tokenizer()

    def metrics(self) -> str:
        """All metrics, in Prometheus's text format."""
        return self._running().metrics()

    def _running(self) -> LLM:
        if self._llm is None:
            raise RuntimeError("this AsyncLLM has been shut down; make a new one")
        return self._llm

    def _abort(self, names: Iterable[str]) -> None:
        for name in names:
            if self._llm and (stream := self._streams.get(name)):
                self._llm._engine.abort(stream)

    async def _stream(
        self,
        fields: dict[str, object],
        params: SamplingParams | None,
        request_id: str | None,
        priority: int,
    ) -> AsyncGenerator[RequestOutput, None]:
        llm = self._running()
        params = llm.get_default_sampling_params() if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError("sampling_params must be a SamplingParams")
        params = replace(params)  # The caller may change its own for the next request.
        kind = RequestOutputKind(params.output_kind)
        request = llm._request(fields, params, priority)
        name = uuid.uuid4().hex if request_id is None else request_id
        with open_stream() as (stream, has_outputs):
            if self._streams.setdefault(name, stream) is not stream:
                raise ValueError(f"the request {name!r} is still running; give another request_id")
            try:
                # Tokenizing and compiling a constraint can take seconds.
                prompt_tokens = await asyncio.to_thread(llm._engine.submit, stream, request)
                first: RequestOutput | None = None
                wholes: dict[int, CompletionOutput] = {}
                finished = False
                while not finished:
                    await has_outputs.wait()
                    has_outputs.clear()
                    choices = llm._engine.take(stream)
                    finished = any(choice["last"] for choice in choices)
                    is_first = first is None
                    first = first or llm._request_output(request, params, prompt_tokens, choices)
                    outputs = [_add(wholes, llm._completion(each, params)) for each in choices]
                    output = replace(first, request_id=name, outputs=outputs, finished=finished)
                    if kind is RequestOutputKind.DELTA:
                        yield output if is_first else replace(output, prompt_logprobs=None)
                    elif finished or kind is RequestOutputKind.CUMULATIVE:
                        yield replace(output, outputs=[wholes[index] for index in sorted(wholes)])
            finally:
                del self._streams[name]
                llm._engine.abort(stream)


AsyncLLMEngine = AsyncLLM


def _add(wholes: dict[int, CompletionOutput], delta: CompletionOutput) -> CompletionOutput:
    """Replaces the choice's whole with a longer one. Gives the delta, with the whole's score."""
    old = wholes.get(delta.index) or CompletionOutput(delta.index, "", [], None, None)
    if delta.cumulative_logprob is not None:
        delta.cumulative_logprob += old.cumulative_logprob or 0
    calls = {call.index: call for call in old.tool_calls}
    for piece in delta.tool_calls:
        start = calls.get(piece.index) or replace(piece, arguments="")
        calls[piece.index] = replace(start, arguments=start.arguments + piece.arguments)
    wholes[delta.index] = replace(
        delta,
        text=old.text + delta.text,
        token_ids=old.token_ids + delta.token_ids,
        logprobs=None if delta.logprobs is None else (old.logprobs or []) + delta.logprobs,
        content=None if delta.content is None else (old.content or "") + delta.content,
        reasoning=(old.reasoning or "") + (delta.reasoning or "") or None,
        tool_calls=list(calls.values()),
    )
    return delta
