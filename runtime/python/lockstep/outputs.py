"""What `LLM` and `AsyncLLM` return. The names are vLLM's."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Logprob:
    logprob: float
    """The model's own, before temperature and penalties."""
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, unless the answer was cut off."""
    index: int = 0
    """Which call of the choice. In a stream of deltas, only its first piece has `id` and `name`."""


@dataclass
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token: its own entry first, and then the likeliest."""
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    # From `chat` only: `text`, taken apart.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    routed_experts: Any = field(default=None, compare=False)
    """Once it has finished, if asked for: a NumPy array of (positions, layers, experts)."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """For each prompt token. The first has nothing before it, and so has None."""
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0
