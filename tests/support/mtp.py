"""Multi-token prediction heads in PyTorch, and tiny checkpoints that have one.

`transformers` has no such head. This one follows section 2.2 of the DeepSeek-V3 report: at each
position, the main model's hidden state and the next token's embedding are normalised, joined and
projected, and go through one decoder layer and the main model's output head. Published weights take
the embedding first, and the hidden state after its final norm. A further draft takes the head's own
hidden state in place of the main model's. The layer and its final norm are a one-layer model of the
family, from `transformers`.
"""

import re
from typing import NamedTuple

import numpy as np

from tests.support import oracle
from tests.support.checkpoints import save_safetensors
from tests.support.families import write_family

DEEPSEEK_LIKE = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
QWEN_LIKE = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
# What makes a family's only layer one with attention and experts.
ONE_LAYER = {
    **dict.fromkeys(DEEPSEEK_LIKE, {"first_k_dense_replace": 0}),  # noqa: RUF024
    **dict.fromkeys(QWEN_LIKE, {"full_attention_interval": 1}),  # noqa: RUF024
    "qwen3_next": {"full_attention_interval": 1, "mlp_only_layers": []},
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": {"mlp_layer_types": ["sparse"], "index_topk_pattern": "F"},
}


class Joining(NamedTuple):
    """The head's weights before its layer, with the norms' as they multiply."""

    embedding_norm: object
    hidden_norm: object
    projection: object


def head_states(layer, joining, embeddings, hidden):
    """The head's final hidden states. `layer` is a one-layer model without an output head."""
    import torch

    def norm(rows, weight):
        return torch.nn.functional.rms_norm(rows, weight.shape, weight, layer.config.rms_norm_eps)

    halves = [norm(embeddings, joining.embedding_norm), norm(hidden, joining.hidden_norm)]
    inputs = torch.cat(halves, -1) @ joining.projection.T
    return layer(inputs_embeds=inputs, use_cache=False).last_hidden_state


def published(family, main_layers, layer_tensors, joining):
    """A head's tensors as its maker stores them, from those of a one-layer model."""
    embedding_norm, hidden_norm, projection = (np.asarray(each) for each in joining)
    if family in QWEN_LIKE:
        layer, final = "mtp.layers.0", "mtp.norm"
        own = {"mtp.pre_fc_norm_embedding": embedding_norm - 1, "mtp.fc": projection}
        own["mtp.pre_fc_norm_hidden"] = hidden_norm - 1
    else:
        layer = f"model.layers.{main_layers}"
        final = f"{layer}.shared_head.norm"
        own = {f"{layer}.enorm": embedding_norm, f"{layer}.hnorm": hidden_norm}
        own[f"{layer}.eh_proj"] = projection
    tensors = {f"{name}.weight": values for name, values in own.items()}
    for name, values in layer_tensors.items():
        if found := re.fullmatch(r"model\.(?:language_model\.)?(layers\.0|norm)(\..*)", name):
            tensors[(final if found[1] == "norm" else layer) + found[2]] = values
    return tensors


def text_model(model):
    return getattr(model.model, "language_model", model.model)


class WithHead:
    """A family's random checkpoint with a random head, in `folder`, and the head's reference."""

    def __init__(self, parent, family, **overrides):
        import torch
        from safetensors.torch import load_file

        def stored(folder):
            tensors = load_file(folder / "model.safetensors")
            return {name: each.float().numpy() for name, each in tensors.items()}

        def vary(tensors):  # Or it would be much like the main model's first layer.
            for name, values in tensors.items():
                tensors[name] = rng.permutation(values)

        rng = np.random.default_rng(1)
        self.folder = write_family(parent / "main", family, **overrides)
        one_layer = write_family(
            parent / "layer", family, vary, num_hidden_layers=1, **ONE_LAYER[family], **overrides
        )
        self._main, self._layer = oracle.load(str(self.folder)), oracle.load(str(one_layer))
        config = text_model(self._main).config
        width = config.hidden_size
        weights = [*rng.uniform(0.5, 1.5, (2, width)), rng.normal(0, 0.3, (width, 2 * width))]
        self._joining = Joining(*(torch.tensor(each).bfloat16().float() for each in weights))
        head = published(family, config.num_hidden_layers, stored(one_layer), self._joining)
        tensors = stored(self.folder) | head
        (self.folder / "model.safetensors").unlink()  # `transformers` may have mapped it.
        save_safetensors(self.folder / "model.safetensors", tensors, "bfloat16")
        self._states = {}

    def _hidden_and_states(self, tokens, drafts):
        import torch

        if (tokens, drafts) not in self._states:
            main = text_model(self._main)
            if drafts:
                hidden, states = self._hidden_and_states(tokens, drafts[:-1])
                hidden = torch.cat([hidden, states[:, -1:]], 1)
            else:
                hidden = main(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
            embeddings = main.embed_tokens(torch.tensor([tokens[1:] + drafts]))
            states = head_states(text_model(self._layer), self._joining, embeddings, hidden)
            self._states[tokens, drafts] = hidden, states
        return self._states[tokens, drafts]

    def logprobs(self, tokens, drafts):
        """For the draft that follows a sequence's `tokens` and these earlier `drafts`."""
        import torch

        with torch.no_grad():
            _, states = self._hidden_and_states(tuple(tokens), tuple(drafts))
            return self._main.lm_head(states[0, -1]).log_softmax(-1).numpy()
