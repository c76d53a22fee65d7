"""An installed tree that has been moved, used from outside the source tree."""

import os
import re
import shutil

import pytest

from tests.package.installed import (
    CACHE,
    FOX,
    answer,
    build,
    build_examples,
    check_block_tables,
    check_c_manual,
    check_hello,
    check_scheduler,
    install,
    run,
    write_model,
)
from tests.support.cuda import EMULATED_MODULE, checked, needs_emulator
from tests.support.program import BUILD, ROOT


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float32"))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("install"))


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    source = tmp_path_factory.mktemp("user") / "examples"
    shutil.copytree(prefix / "share/doc/lockstep/examples", source)
    return build_examples(source, prefix)


def test_the_tree_is_whole_and_names_no_folder_that_it_came_from(prefix):
    files = {path.name: path for path in prefix.rglob("*") if path.is_file()}
    wanted = {path.name for path in ROOT.glob("*/include/lockstep/*.h")}
    wanted |= {path.name for path in BUILD.glob("lib/liblockstep_cuda.so")}
    wanted |= {path.name for path in BUILD.glob("lib/lockstep-trials")}
    wanted |= {"lockstep", "liblockstep.so.1", "grafana.json", "alerts.yml", "XGrammar.txt"}
    assert wanted - files.keys() == set()
    assert all(os.access(files[name], os.X_OK) for name in ("multi-node", "serve.sbatch"))
    for name, path in files.items():
        if (
            name.endswith((".cmake", ".pc"))
            or name in ("lockstep", "lockstep-trials")
            or ".so" in name
        ):
            elf = path.read_bytes().startswith(b"\x7fELF")
            text = run("readelf", "--dynamic", path) if elf else path.read_text()
            assert not any(str(old) in text for old in (ROOT, BUILD, prefix.parent)), path


def test_the_program_runs_on_its_own_library(prefix, tiny_model):
    program = prefix / "bin/lockstep"
    assert re.search(rf"liblockstep\.so\.1 => {prefix}/", run("ldd", program))
    flags = ["--prompt", FOX, "--temperature", 0, "--max-tokens", 16]
    assert run(program, "generate", tiny_model, *flags).strip() == answer(tiny_model, FOX).strip()


@needs_emulator
def test_the_library_finds_and_runs_its_check_of_a_gpu(prefix, tiny_model, tmp_path):
    # Away from the build's own lockstep-trials, which would be found first.
    module = shutil.copy(EMULATED_MODULE, tmp_path)
    env = checked(tmp_path, multiprocessors=2) | {"LOCKSTEP_CUDA_MODULE": module}
    flags = ["--device", "cuda", "--input-len", 3, "--output-len", 1, "--num-blocks", 4]
    flags += ["--max-model-len", 16, "--max-num-batched-tokens", 8]
    run(prefix / "bin/lockstep", "bench", tiny_model, *flags, **env)
    assert list((tmp_path / "gpu-verdicts").iterdir())


@pytest.mark.parametrize("check", [check_hello, check_block_tables, check_scheduler])
def test_the_examples(examples, tiny_model, check):
    check(examples, tiny_model)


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
    blocks = re.findall(r"```c\n(.*?)```", (ROOT / "docs/c-api.md").read_text(), re.DOTALL)
    check_c_manual(blocks, prefix, tiny_model, tmp_path)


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
