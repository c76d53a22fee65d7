"""An installed tree that has been moved, used from outside the source tree."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.checkpoints import write_llama
from tests.support.greedy import greedy_text, tokenizer
from tests.support.program import BUILD, MPIRUN, ROOT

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


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """The examples keep the default number formats, which for this checkpoint are the oracle's."""
    return write_llama(tmp_path_factory.mktemp("float32"), dtype="float32")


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
    wanted |= {"lockstep", "liblockstep.so.1", "grafana.json", "alerts.yml", "XGrammar.txt"}
    assert wanted - files.keys() == set()
    assert all(os.access(files[name], os.X_OK) for name in ("multi-node", "serve.sbatch"))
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


def test_hello(examples, tiny_model, tmp_path):
    assert run(examples / "hello", tiny_model, FOX) == answer(tiny_model, FOX) + "\n"
    assert "config.json" in run(examples / "hello", tmp_path, FOX, status=1)


def test_block_tables(examples, tiny_model):
    prompts = ["Hello there", RANKS, FOX]
    printed = run(examples / "block_tables", tiny_model, *prompts)
    lines = [f"{prompt}{answer(tiny_model, prompt)}\n" for prompt in prompts]
    assert all(line in printed for line in lines)
    assert len(printed) == sum(map(len, lines))


@pytest.mark.skipif("LOCKSTEP_MPI:BOOL=ON" not in CACHE, reason="the build has no MPI")
def test_scheduler_routes_by_prefix_and_then_by_free_blocks(examples, tiny_model, tmp_path):
    def shared(first, second):
        common = os.path.commonprefix([tokenizer(tiny_model).encode(p) for p in (first, second)])
        assert len(common) >= 16
        return len(common) // 16 * 16

    # By the third prompt engine 1 has more blocks free, so only the prefix sends it to engine 0.
    routes = [(FOX, 0, 0), (RANKS, 1, 0)]
    routes += [(FOX + "Hello", 0, shared(FOX, FOX + "Hello"))]
    routes += [(RANKS + "Hello", 1, shared(RANKS, RANKS + "Hello"))]
    prompts = [prompt for prompt, _, _ in routes]
    # mpirun may mix two ranks' output within a line, so each writes its own file.
    apart = ["sh", "-c", 'exec "$@" > "$0/$PMIX_RANK.out"', tmp_path]
    run(*MPIRUN, "-np", 4, *apart, examples / "scheduler", tiny_model, *prompts)
    printed = "".join(file.read_text() for file in tmp_path.glob("*.out"))
    for prompt, engine, cached in routes:
        assert (
            f"engine {engine}, {cached} cached: {prompt}{answer(tiny_model, prompt)}\n" in printed
        )


def test_a_project_without_cpp_finds_the_package_by_version(prefix, tiny_model, tmp_path):
    version = re.search(r"CMAKE_PROJECT_VERSION:STATIC=(.*)", CACHE)[1]
    shutil.copy(ROOT / "examples/hello.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(Host C)
        find_package(Lockstep 99 QUIET)
        if(Lockstep_FOUND)
          message(FATAL_ERROR "the version was not checked")
        endif()
        find_package(Lockstep {version} REQUIRED)
        add_executable(hello hello.c)
        target_link_libraries(hello PRIVATE Lockstep::lockstep)""")
    assert run(build(tmp_path, prefix) / "hello", tiny_model, FOX) == answer(tiny_model, FOX) + "\n"


def test_pkg_config_builds_the_manuals_programs_as_c99(prefix, tiny_model, tmp_path):
    (found,) = prefix.rglob("lockstep.pc")
    flags = run("pkg-config", "--cflags", "--libs", "lockstep", PKG_CONFIG_PATH=found.parent)
    manual = (ROOT / "docs/c-api.md").read_text()
    source = "".join(re.findall(r"```c\n(.*?)```", manual, re.DOTALL))
    (tmp_path / "manual.c").write_text(
        source
        + """int main(int argc, char** argv) {
          lockstep_engine* engine = load(argv[argc - 2]);
          int failed = !engine || stream(engine, argv[argc - 1]) || ask_with_tools(engine);
          lockstep_engine_destroy(engine);
          return failed;
        }"""
    )
    program = tmp_path / "manual"
    run("cc", "-std=c99", *WARNINGS.split(), tmp_path / "manual.c", "-o", program, *flags.split())
    printed = run(program, tiny_model, FOX, LD_LIBRARY_PATH=found.parents[1])
    assert printed.startswith(answer(tiny_model, FOX) + "\nset_light {")


def test_the_deb_declares_what_it_needs(tmp_path):
    """tests/package/check-installs installs one too, which needs root."""
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("lockstep_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    wanted = {"ca-certificates", "libstdc++6", "libcurl4", "libpcre2-8-0", "libxxhash0"}
    if "libmpi.so.40" in run("readelf", "--dynamic", BUILD / "lib/liblockstep.so"):
        wanted |= {"libopenmpi3", "openmpi-bin"}
    assert wanted - {each.split()[0] for each in depends.split(",")} == set()
    contents = run("dpkg-deb", "--contents", package)
    assert "./usr/bin/lockstep\n" in contents
    has_module = "/liblockstep_cuda.so\n" in contents
    assert has_module == (BUILD / "lib/liblockstep_cuda.so").exists()
    assert has_module == ("libcublas" in run("dpkg-deb", "--field", package, "Suggests"))


def test_as_a_subdirectory_it_leaves_the_host_project_alone(tmp_path):
    """tests/package/check-installs builds it this way too, which takes too long for every run."""
    shutil.copy(ROOT / "examples/hello.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        project(Host C)
        add_subdirectory({ROOT} lockstep)
        add_executable(hello hello.c)
        target_link_libraries(hello PRIVATE Lockstep::lockstep)
        foreach(name product examples PkgConfig::xxhash fmt::fmt)
          if(TARGET ${{name}})
            message(FATAL_ERROR "${{name}} is taken")
          endif()
        endforeach()""")
    out = tmp_path / "out"
    run("cmake", "-GNinja", tmp_path, "-B", out, "-DLOCKSTEP_CUDA=OFF")
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (out / "CMakeCache.txt").read_text()
    left = ["compile_commands.json", "CPackConfig.cmake", "CTestTestfile.cmake", "lockstep/tests"]
    assert not any((out / name).exists() for name in left)
    run("cmake", "--install", out, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()
    commands = run("ninja", "-C", out, "-t", "commands", "hello").splitlines()
    (own,) = [command for command in commands if command.endswith("/hello.c")]
    assert not re.search(r" -[OWf]", own)
    assert all(" -O" in command for command in commands if command.endswith(".cc"))
