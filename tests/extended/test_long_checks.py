"""The checks that are programs of their own, so that one run covers them all."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.program import ROOT

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def needs(program, packages):
    return pytest.mark.skipif(not shutil.which(program), reason=f"it needs {packages}")


def status_of(*command):
    return subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, check=False).returncode


@as_root
@needs("ip", "iproute2")
def test_a_job_across_two_hosts():
    assert status_of("tests/network-check") == 0


@as_root
@needs("ip", "iproute2")
@needs("slurmd", "slurm-wlm and munge")
def test_a_job_under_slurm():
    assert status_of("tests/slurm-check") == 0


@pytest.mark.parametrize("way", [pytest.param("deb", marks=as_root), "fetch", "pip"])
def test_each_way_to_install(real_model, way):
    assert status_of("tests/package/check-installs", real_model, way) == 0


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_every_test_under_a_sanitizer(sanitizer):
    assert status_of("tests/sanitize", sanitizer) == 0


def test_a_minute_of_each_fuzzer():
    assert status_of("tests/sanitize", "fuzz", "60") == 0


def test_a_long_soak():
    assert status_of(sys.executable, "-m", "tests.bench.soak") == 0


def test_a_soak_through_the_front():
    assert status_of(sys.executable, "-m", "tests.bench.front", "soak") == 0
