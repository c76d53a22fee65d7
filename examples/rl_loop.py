"""A small reinforcement-learning loop: PyTorch trains, and Lockstep writes the rollouts.

    pip install torch transformers
    python examples/rl_loop.py --ranks 2

The model learns to go on in Capitalised Words. Each step prints its mean reward, and a digest of
its rollouts, which is the same for any --ranks.
"""

import argparse
import hashlib

import torch
from lockstep import LLM, SamplingParams
from transformers import AutoModelForCausalLM

# Each is four tokens long, so that a batch needs no padding.
PROMPTS = ["The title of the", "We went to see", "My favourite book is", "They named it the"]
ROLLOUTS = 4  # For each prompt.
TOKENS = 8
TRAINED_LAYERS = 2


def reward(pieces: list[str]) -> float:
    return sum(piece.strip()[:1].isupper() for piece in pieces) / len(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description="A small RL loop, with Lockstep for rollouts.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    llm = LLM(arguments.model, tensor_parallel_size=arguments.ranks, deterministic=True)
    tokenizer = llm.get_tokenizer()
    policy = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    policy.requires_grad_(False)
    policy.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    trained = {name: value for name, value in policy.named_parameters() if value.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), lr=2e-3)

    for step in range(arguments.steps):
        params = SamplingParams(n=ROLLOUTS, max_tokens=TOKENS, ignore_eos=True, seed=step)
        results = llm.generate(PROMPTS, params, use_tqdm=False)
        rollouts = [
            (result.prompt_token_ids or []) + choice.token_ids
            for result in results
            for choice in result.outputs
        ]
        pieces = [[tokenizer.decode([token]) for token in each[-TOKENS:]] for each in rollouts]
        rewards = torch.tensor([reward(each) for each in pieces]).view(len(PROMPTS), ROLLOUTS)
        digest = hashlib.sha256(repr(rollouts).encode()).hexdigest()[:16]
        print(f"step {step} reward {rewards.mean():.3f} rollouts {digest}", flush=True)

        llm.sleep()  # On a GPU, the trainer now has its memory.
        tokens = torch.tensor(rollouts)
        logits = policy(tokens[:, :-1], logits_to_keep=TOKENS, use_cache=False).logits
        logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -TOKENS:, None]).sum((1, 2))
        # As in GRPO, a rollout counts by how it compares with the others for its prompt.
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        optimizer.zero_grad()
        (-advantages * logprobs).mean().backward()
        optimizer.step()

        llm.update_weights(trained)
        llm.wake_up()


if __name__ == "__main__":
    main()
