"""What the launch scripts do on one host. tests/slurm-check and tests/network-check do the rest."""

import subprocess

import pytest

from tests.support.program import PROGRAM, ROOT


def run(script, *arguments):
    command = [ROOT / "launch" / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_multi_node_starts_each_hosts_ranks(tiny_model):
    result = run("multi-node", "localhost:3", PROGRAM, "generate", tiny_model, "--prompt", "Hi")
    assert result.returncode == 0, result.stderr
    assert "on 3 ranks" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["multi-node"], "HOST:RANKS"),
        (["multi-node", "localhost", PROGRAM], "node1:4"),
        (["multi-node", "localhost:2", "absent-program"], "no program 'absent-program'"),
        (["serve.sbatch"], "usage: sbatch"),
    ],
)
def test_bad_usage(arguments, words):
    result = run(*arguments)
    assert result.returncode == 2
    assert words in result.stderr
