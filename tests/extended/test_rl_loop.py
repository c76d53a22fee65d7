"""examples/rl_loop.py on the real SmolLM2-135M."""

import os
import re
import statistics
import subprocess
import sys

from tests.support.checkpoints import REAL_MODEL, download
from tests.support.program import BUILD, ROOT


def run(ranks):
    """The reward and the digest of each step."""
    example = [sys.executable, ROOT / "examples/rl_loop.py", "--model", download(REAL_MODEL)]
    printed = subprocess.check_output(
        [*example, "--ranks", str(ranks)],
        env=os.environ | {"PYTHONPATH": str(BUILD / "python"), "OMP_NUM_THREADS": "1"},
        text=True,
    )
    print(printed)
    return [(float(r), digest) for r, digest in re.findall(r"reward (\S+) rollouts (\w+)", printed)]


def test_the_reward_rises_and_the_rollouts_are_the_same_on_other_ranks():
    steps = run(1)
    rewards = [reward for reward, _ in steps]
    assert len(set(steps)) == 10
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.2
    assert run(3) == steps
