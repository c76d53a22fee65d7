"""The families with experts."""

CONFIGS = {}
EDITS = {}
SHAPES = {}
LOGITS = {}
