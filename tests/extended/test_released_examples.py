"""The last release's examples, and the code in its manual, against an install of this build."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.package.installed import (
    FOX,
    RANKS,
    WARNINGS,
    answer,
    build_examples,
    check_block_tables,
    check_c_manual,
    check_hello,
    check_scheduler,
    install,
    run,
    write_model,
)
from tests.support.checkpoints import REAL_MODEL
from tests.support.program import BUILD, MPIRUN, ROOT
from tests.support.server import Server

RELEASE = "29ba65b507dc3563085d74d2f39f92fa05a611a0"
# How many code blocks each page has, so that a new release's are not left out unseen. The one in
# models.md quotes the library's own source, which no user's program can call.
BLOCKS = {
    ("c-api", "c"): 2,
    ("embedding", "cpp"): 3,
    ("models", "cpp"): 1,
    ("operators", "cpp"): 1,
    ("operators", "python"): 10,
    ("python", "python"): 3,
    ("serving", "python"): 2,
    ("structured-output", "python"): 1,
    ("tools", "cpp"): 1,
    ("tools", "python"): 1,
}
HEADERS = """
#include <lockstep/chat.h>
#include <lockstep/engine.h>
#include <chrono>
#include <iostream>
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    git = ["git", "-C", ROOT]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", RELEASE]).returncode:
        pytest.skip(f"it needs the git history, back to {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    run(*git, "archive", "-o", folder / "tree.tar", RELEASE, "README.md", "docs", "examples")
    run("tar", "-C", folder, "-xf", folder / "tree.tar")
    return folder


@pytest.fixture(scope="module")
def blocks(release):
    """The code blocks of each page, by its name and their language."""
    found = {}
    for page in release.rglob("*.md"):
        for language, code in re.findall(r"```(c|cpp|python)\n(.*?)```", page.read_text(), re.S):
            found.setdefault((page.stem, language), []).append(code)
    return found


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float32"))


@pytest.fixture(scope="module")
def chat_model(real_model, tmp_path_factory):
    """For the examples that need sense in their answers. It is greedy, so every run is alike."""
    folder = tmp_path_factory.mktemp("chat")
    for file in Path(real_model).iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file.resolve())
    (folder / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 100}')
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


@pytest.fixture(scope="module")
def examples(release, prefix):
    return build_examples(release / "examples", prefix)


@pytest.fixture
def compile_cpp(prefix, tmp_path):
    def compile_(source, compiler="c++"):
        (found,) = prefix.rglob("lockstep.pc")
        flags = run("pkg-config", "--cflags", "--libs", "lockstep", PKG_CONFIG_PATH=found.parent)
        (tmp_path / "host.cc").write_text(source)
        command = [compiler, "-std=c++20", "-DOMPI_SKIP_MPICXX", *WARNINGS.split()]
        command += ["-Wno-missing-field-initializers"]  # The API is made for naming some fields.
        command += [tmp_path / "host.cc", "-o", tmp_path / "host", *flags.split()]
        run(*command, f"-Wl,-rpath,{found.parents[1]}")
        return tmp_path / "host"

    return compile_


def run_python(script):
    """With the package as the build lays it out. test_long_checks.py covers `pip install`."""
    return run(sys.executable, "-c", script, PYTHONPATH=BUILD / "python")


def test_no_code_block_is_left_out(blocks):
    assert {key: len(found) for key, found in blocks.items()} == BLOCKS


@pytest.mark.parametrize("check", [check_hello, check_block_tables, check_scheduler])
def test_the_examples_folder(examples, model, check):
    check(examples, model)


def test_the_c_api(blocks, prefix, model, tmp_path):
    check_c_manual(blocks["c-api", "c"], prefix, model, tmp_path)


def test_an_engine_in_cpp(blocks, compile_cpp, model):
    source = blocks["embedding", "cpp"][0].replace(REAL_MODEL, str(model))
    greedy = source.replace("engine.submit(", "request.sampling.temperature = 0; engine.submit(")
    assert run(compile_cpp(greedy)) == answer(model, "The capital of France is")


def test_a_hosts_communicator(blocks, compile_cpp, model):
    submit = f"""
        lockstep::Request request;
        request.prompt = engine.tokenizer()->encode("{FOX}", true);
        request.sampling.max_tokens = 16;
        request.sampling.temperature = 0;
        request.on_output = [](const lockstep::Output& output) {{ std::cout << output.text; }};
        engine.submit(std::move(request));
        engine.drain();"""
    source = f"""{HEADERS}#include <lockstep/mpi.h>
        #include <mpi.h>
        int main() {{
          int provided;
          MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
          {{
            const MPI_Comm comm = MPI_COMM_WORLD;
            lockstep::EngineOptions options;
            options.model = "{model}";
            {blocks["embedding", "cpp"][1].replace("// Submit requests.", submit)}
          }}
          MPI_Finalize();
        }}"""
    assert run(*MPIRUN, "-np", 2, compile_cpp(source, "mpicxx")) == answer(model, FOX)


def test_moving_a_request(blocks, compile_cpp, model):
    source = f"""{HEADERS}
        int main() {{
          lockstep::EngineOptions options;
          options.model = "{model}";
          options.own_thread = false;
          lockstep::Engine from(options), to(options);
          lockstep::Request request;
          request.prompt = from.tokenizer()->encode("{RANKS}", true);
          request.sampling.max_tokens = 16;
          request.sampling.temperature = 0;
          request.on_output = [](const lockstep::Output& output) {{ std::cout << output.text; }};
          const lockstep::RequestId id = from.submit(std::move(request));
          for (int step = 0; step < 5; ++step) from.step();
          {blocks["embedding", "cpp"][2]}
          to.drain();
        }}"""
    assert run(compile_cpp(source)) == answer(model, RANKS)


def test_tools_in_cpp(blocks, compile_cpp, chat_model):
    source = f"""{HEADERS}
        int main() {{
          lockstep::EngineOptions options;
          options.model = "{chat_model}";
          lockstep::Engine engine(options);
          {blocks["tools", "cpp"][0]}
        }}"""
    assert "get_time{" in run(compile_cpp(source))


def test_the_operators_in_cpp(blocks, compile_cpp):
    run(compile_cpp(blocks["operators", "cpp"][0]))  # Its exit status is its own check.


def test_the_operators_in_python(blocks):
    run_python("\n".join(blocks["operators", "python"]))  # These have their own assertions.


def test_the_python_api(blocks, chat_model):
    printed = run_python("\n".join(blocks["python", "python"]).replace(REAL_MODEL, str(chat_model)))
    assert re.search(r"Paris.*^(yes|no)$.*^get_weather \{", printed, re.S | re.M)


@pytest.fixture(scope="module")
def server(chat_model):
    with Server(chat_model, "--max-model-len", 1024, processes=0) as running:
        yield running


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("serving", r"\w"),
        ("structured-output", r"^name=.* population=\d+$"),
        ("tools", r"^get_weather \{'city': "),
    ],
)
def test_the_servers_clients(blocks, server, page, printed):
    script = "\n".join(blocks[page, "python"])
    assert "http://127.0.0.1:8000" in script
    assert re.search(printed, run_python(script.replace("http://127.0.0.1:8000", server.url)))
