"""An installed tree that has been moved, used from outside the source tree."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.greedy import greedy_text
from tests.support.program import BUILD, ROOT

# The examples keep the default 16-bit cache, so the oracle's choices must be clear ones.
MARGIN = 0.004
FOX = "The quick brown fox jumps over the lazy dog while the other dogs sleep in the sun. " * 3
RANKS = (
    "Ranks share the heads of attention, and every rank keeps a pool of blocks for its keys. " * 2
)
WARNINGS = "-Wall -Wextra -Wpedantic -Werror"
CACHE = (BUILD / "CMakeCache.txt").read_text()


def run(*command, status=0, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, timeout=300
    )
    assert done.returncode == status, (done.stdout + done.stderr).decode()
    return (done.stderr if status else done.stdout).decode()


def build(source, prefix, *flags):
    run("cmake", "-GNinja", source, "-B", source / "out", f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    run("cmake", "--build", source / "out")
    return source / "out"


def answer(model, prompt):
    return greedy_text(model, prompt, 16, MARGIN)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    source = tmp_path_factory.mktemp("user") / "examples"
    shutil.copytree(prefix / "share/doc/lockstep/examples", source)
    return build(source, prefix, f"-DCMAKE_C_FLAGS={WARNINGS}", f"-DCMAKE_CXX_FLAGS={WARNINGS}")


def test_the_tree_is_whole_and_names_no_folder_that_it_came_from(prefix):
    files = {path.name: path for path in prefix.rglob("*") if path.is_file()}
    wanted = {path.name for path in ROOT.glob("*/include/lockstep/*.h")}
    wanted |= {path.name for path in BUILD.glob("lib/liblockstep_cuda.so")}
    wanted |= {"lockstep", "liblockstep.so.1", "grafana.json", "alerts.yml", "Highway.txt"}
    assert wanted - files.keys() == set()
    for name, path in files.items():
        if name.endswith((".cmake", ".pc")) or name == "lockstep" or ".so" in name:
            elf = path.read_bytes().startswith(b"\x7fELF")
            text = run("readelf", "--dynamic", path) if elf else path.read_text()
            assert not any(str(old) in text for old in (ROOT, BUILD, prefix.parent)), path


def test_the_program_runs_on_its_own_library(prefix, tiny_model):
    program = prefix / "bin/lockstep"
    assert re.search(rf"liblockstep\.so\.1 => {prefix}/", run("ldd", program))
    flags = ["--prompt", FOX, "--temperature", 0, "--max-tokens", 16]
    assert run(program, "generate", tiny_model, *flags).strip() == answer(tiny_model, FOX).strip()


def test_block_tables(examples, tiny_model):
    prompts = ["Hello there", RANKS, FOX]
    printed = run(examples / "block_tables", tiny_model, *prompts)
    lines = [f"{prompt}{answer(tiny_model, prompt)}\n" for prompt in prompts]
    assert all(line in printed for line in lines)
    assert len(printed) == sum(map(len, lines))
