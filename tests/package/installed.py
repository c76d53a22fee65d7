"""Installs the build, and checks examples that are built against it."""

import os
import subprocess

import pytest

from tests.support.checkpoints import write_llama
from tests.support.greedy import greedy_text, tokenizer
from tests.support.program import BUILD, MPIRUN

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
    return greedy_text(model, prompt, 16)


def write_model(folder):
    """The examples keep the default number formats, which for this checkpoint are the oracle's."""
    return write_llama(folder, dtype="float32")


def install(folder):
    """The prefix of an installed tree, which has been moved since."""
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def build_examples(source, prefix):
    return build(source, prefix, f"-DCMAKE_C_FLAGS={WARNINGS}", f"-DCMAKE_CXX_FLAGS={WARNINGS}")


def check_hello(examples, model):
    assert run(examples / "hello", model, FOX) == answer(model, FOX) + "\n"
    assert "config.json" in run(examples / "hello", examples, FOX, status=1)


def check_block_tables(examples, model):
    prompts = ["Hello there", RANKS, FOX]
    printed = run(examples / "block_tables", model, *prompts)
    lines = [f"{prompt}{answer(model, prompt)}\n" for prompt in prompts]
    assert all(line in printed for line in lines)
    assert len(printed) == sum(map(len, lines))


def check_scheduler(examples, model):
    """It routes by prefix, and then by free blocks."""
    if "LOCKSTEP_MPI:BOOL=ON" not in CACHE:
        pytest.skip("the build has no MPI")

    def shared(first, second):
        common = os.path.commonprefix([tokenizer(model).encode(p) for p in (first, second)])
        assert len(common) >= 16
        return len(common) // 16 * 16

    # By the third prompt engine 1 has more blocks free, so only the prefix sends it to engine 0.
    routes = [(FOX, 0, 0), (RANKS, 1, 0)]
    routes += [(FOX + "Hello", 0, shared(FOX, FOX + "Hello"))]
    routes += [(RANKS + "Hello", 1, shared(RANKS, RANKS + "Hello"))]
    prompts = [prompt for prompt, _, _ in routes]
    # mpirun may mix two ranks' output within a line, so each writes its own file.
    apart = ["sh", "-c", 'exec "$@" > "$0/$PMIX_RANK.out"', examples]
    run(*MPIRUN, "-np", 4, *apart, examples / "scheduler", model, *prompts)
    printed = "".join(file.read_text() for file in examples.glob("*.out"))
    for prompt, engine, cached in routes:
        assert f"engine {engine}, {cached} cached: {prompt}{answer(model, prompt)}\n" in printed


def check_c_manual(blocks, prefix, model, folder):
    """Builds the code blocks of docs/c-api.md as C99, with pkg-config."""
    (found,) = prefix.rglob("lockstep.pc")
    flags = run("pkg-config", "--cflags", "--libs", "lockstep", PKG_CONFIG_PATH=found.parent)
    (folder / "manual.c").write_text(
        "".join(blocks)
        + """int main(int argc, char** argv) {
          lockstep_engine* engine = load(argv[argc - 2]);
          int failed = !engine || stream(engine, argv[argc - 1]) || ask_with_tools(engine);
          lockstep_engine_destroy(engine);
          return failed;
        }"""
    )
    program = folder / "manual"
    run("cc", "-std=c99", *WARNINGS.split(), folder / "manual.c", "-o", program, *flags.split())
    printed = run(program, model, FOX, LD_LIBRARY_PATH=found.parents[1])
    assert printed.startswith(answer(model, FOX) + "\nset_light {")
