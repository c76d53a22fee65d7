"""Request bodies that several of the server's tests send."""

import random

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello there"}]

# Greedy, of a fixed length, and with all that shows whether two answers have the same bits.
EXACT = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 2}

# Far more work than any test waits for, so it runs until its client leaves.
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 8000, "n": 32, "ignore_eos": True}


def random_prompt(seed, length):
    return random.Random(seed).choices(range(3, 400), k=length)


def token_ids(chunks):
    return [token for chunk in chunks for c in chunk["choices"] for token in c["token_ids"]]


def tool(name, parameters=None, **more):
    function = {"name": name, **({"parameters": parameters} if parameters else {}), **more}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


def gist(pieces):
    """What one choice says, from its whole form or from its chunks' pieces. Ids are left out."""
    said = {"content": "", "reasoning": "", "calls": [], "finish": pieces[-1]["finish_reason"]}
    for piece in pieces:
        message = piece.get("message") or piece["delta"]
        assert message.get("reasoning") == message.get("reasoning_content")
        for key in ("content", "reasoning"):
            said[key] += message.get(key) or ""
        for call in message.get("tool_calls", []):
            if "id" in call:
                said["calls"].append([call["function"]["name"], ""])
            said["calls"][call.get("index", -1)][1] += call["function"]["arguments"]
    return said
