"""The families with latent attention."""

CONFIGS = {}
EDITS = {}
SHAPES = {}
LOGITS = {}
