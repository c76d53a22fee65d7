"""Conversations, as the extension reads them, and the tokenizer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep._core import Engine

Json = Mapping[str, Any]
Conversation = Sequence[Json]


def chat_fields(
    messages: Conversation,
    *,
    tools: Sequence[Json] | None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool = True,
    add_generation_prompt: bool,
    continue_final_message: bool,
    chat_template_kwargs: Json | None,
) -> dict[str, object]:
    tool_name = None
    if isinstance(tool_choice, Mapping) and tool_choice.get("type") == "allowed_tools":
        tool_choice = json.dumps(dict(tool_choice))
    elif isinstance(tool_choice, Mapping):
        tool_name, tool_choice = tool_choice.get("function", {}).get("name"), None
        if not tool_name:
            raise ValueError('tool_choice must be "none", "auto", "required" or name a function')
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    return {
        "messages": json.dumps(messages),
        "tools": json.dumps(tools) if tools else None,
        "tool_choice": tool_choice,
        "tool_name": tool_name,
        "parallel_tool_calls": parallel_tool_calls,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "chat_template_kwargs": json.dumps(chat_template_kwargs) if chat_template_kwargs else None,
    }


class Tokenizer:
    """The three methods of a `transformers` tokenizer that scripts use most."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._engine.encode({"text": text, "add_special_tokens": add_special_tokens})

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self._engine.decode({"token_ids": ids, "skip_special_tokens": skip_special_tokens})

    def apply_chat_template(
        self,
        conversation: Conversation,
        tools: Sequence[Json] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: object,
    ) -> str | list[int]:
        fields = chat_fields(
            conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs={**variables, "tools": tools} if tools else variables,
        )
        return self._engine.encode_chat(fields) if tokenize else self._engine.render_chat(fields)
