"""Which chips a build makes machine code for, with scripts in place of nvcc and nvidia-smi."""

import os
import shutil
import subprocess

import pytest

from tests.support.program import ROOT

OLD_TOOLKIT = "sm_80 sm_86 sm_89 sm_90"
NEW_TOOLKIT = OLD_TOOLKIT + " sm_100 sm_103 sm_120"


@pytest.mark.parametrize(
    ("toolkit", "gpus", "setting", "tests", "chips"),
    [
        (NEW_TOOLKIT, "", "auto", "OFF", "80;90;100;120"),
        (NEW_TOOLKIT, "", "auto", "ON", "80;90"),
        (NEW_TOOLKIT, "9.0 9.0", "auto", "OFF", "80;90"),
        (NEW_TOOLKIT, "10.3", "auto", "OFF", "80;90;100"),
        (NEW_TOOLKIT, "8.9 12.0", "auto", "ON", "80;90;120"),
        (NEW_TOOLKIT, "9.0", "all", "ON", "80;90;100;120"),
        (NEW_TOOLKIT, "12.0", "86;89", "OFF", "86;89"),
        (OLD_TOOLKIT, "12.0", "all", "OFF", "80;90"),
    ],
)
def test_the_choice(tmp_path, toolkit, gpus, setting, tests, chips):
    for name, words in {"nvcc": toolkit, "nvidia-smi": gpus}.items():
        script = f"printf '%s\\n' {words}" if words else "echo 'No devices were found'; exit 6"
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "choose.cmake").write_text(
        f'''cmake_minimum_required(VERSION 3.25)
        include("{ROOT}/cmake/CudaChips.cmake")
        lockstep_choose_chips(chips)
        message("${{chips}}")'''
    )
    command = [shutil.which("cmake"), "-DCMAKE_CUDA_COMPILER=nvcc", f"-DLOCKSTEP_TESTS={tests}"]
    command += [f"-DLOCKSTEP_CUDA_CHIPS={setting}", "-P", tmp_path / "choose.cmake"]
    env = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run(command, env=env, capture_output=True, text=True).stderr == chips + "\n"
