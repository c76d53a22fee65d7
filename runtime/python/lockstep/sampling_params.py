"""How to generate. The names and defaults are vLLM's."""

import copy
import json
from dataclasses import dataclass
from enum import Enum
from typing import Any


class RequestOutputKind(Enum):
    """What each output of an `AsyncLLM`'s stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """The form that an answer must have. Set exactly one field."""

    json: str | dict[str, Any] | None = None
    """A JSON Schema."""
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    grammar: str | None = None
    """In EBNF."""

    def __post_init__(self) -> None:
        if sum(value not in (None, False) for value in vars(self).values()) != 1:
            raise ValueError("set exactly one of json, regex, choice, grammar and json_object")
        if "" in (self.json, self.regex, self.grammar) or self.choice == []:
            raise ValueError("json, regex, choice and grammar cannot be empty")


@dataclass
class SamplingParams:
    """The engine checks the values when they are used."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """None is the rest of the context, and 0 only scores the prompt."""
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    routed_experts_prompt_start: int = 0

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _fields(self) -> dict[str, object]:
        """As the extension reads them."""
        fields = {**vars(self), "stop": [self.stop] if isinstance(self.stop, str) else self.stop}
        form = self.structured_outputs
        if form is None:
            return fields
        if not isinstance(form, StructuredOutputsParams):
            raise TypeError(
                "structured_outputs must be a StructuredOutputsParams, "
                f"but is of type {type(form).__name__}"
            )
        schema = json.dumps(form.json) if isinstance(form.json, dict) else form.json
        return {**fields, **vars(form), "json": schema}
