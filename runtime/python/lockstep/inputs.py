"""The forms of a prompt."""

from collections.abc import Sequence
from typing import TypedDict

from lockstep._arrays import Tensor


class _Salted(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: Sequence[int]


class EmbedsPrompt(_Salted):
    prompt_embeds: Tensor
    """Of the shape (positions, hidden size), as the model's embedding layer gives them."""


PromptType = str | TextPrompt | TokensPrompt | EmbedsPrompt
