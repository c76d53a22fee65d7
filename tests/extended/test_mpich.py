"""The tests of MPI jobs, on a build with conda-forge's MPICH in place of Open MPI.

MPICH stays in ~/.cache/lockstep/mpich, and the build in build-mpich/. That has the usual build's
settings, so the compiler cache gives all but the files that are built with MPI's headers.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.environments import from_conda_forge
from tests.support.program import BUILD, PROGRAM, ROOT

pytestmark = pytest.mark.skipif(not shutil.which("micromamba"), reason="it needs micromamba")

OTHER_BUILD = ROOT / "build-mpich"
SETTINGS = (
    r"CMAKE_BUILD_TYPE|CMAKE_\w+_LINKER_FLAGS|LOCKSTEP_(?:CCACHE|CUDA|WERROR)|Python_EXECUTABLE"
)
TESTS = [
    "tests/parallel/test_agreement.py",
    "tests/parallel/test_faults.py",
    "tests/parallel/test_mpi_host.py",
    "tests/parallel/test_stages.py",
    "tests/parallel/test_standalone.py",
    "tests/runtime/c/test_calls.py::test_a_c_host_hands_in_its_communicator",
]


@pytest.fixture(scope="module")
def env():
    """The environment in which the tests use that build, and MPICH's programs."""
    mpich = from_conda_forge("mpich", "mpich=5.0.2")
    variables = {"PATH": f"{mpich}:{os.environ['PATH']}"}
    variables["MPICH_CC"] = f"cc -Wl,-rpath,{mpich.parent / 'lib'}"
    variables |= {"LOCKSTEP_BUILD": str(OTHER_BUILD), "LOCKSTEP_MPIEXEC": str(mpich / "mpiexec")}
    usual = re.findall(rf"(?m)^(?:{SETTINGS}):.*", (BUILD / "CMakeCache.txt").read_text())
    flags = [*usual, "LOCKSTEP_TESTS=ON", f"MPI_C_COMPILER={mpich / 'mpicc'}"]
    flags.append("LOCKSTEP_GLOO=OFF")  # Debian's would load its libibverbs in place of MPICH's.
    configure = [
        "cmake",
        "-GNinja",
        "-S",
        ROOT,
        "-B",
        OTHER_BUILD,
        *(f"-D{each}" for each in flags),
    ]
    subprocess.run(configure, env=os.environ | {"MPICH_CC": "cc"}, check=True)
    targets = ["lockstep_program", "mpi_host"]
    subprocess.run(["cmake", "--build", OTHER_BUILD, "--target", *targets], check=True)
    return os.environ | variables


def run(env, *words):
    words = ["timeout", "120", *map(str, words)]
    return subprocess.run(words, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_the_doctor_finds_mpich_and_its_sums_right(env, shared_memory):
    job = [env["LOCKSTEP_MPIEXEC"], "-n", 3, OTHER_BUILD / "bin/lockstep", "doctor"]
    done = run(env | {"LOCKSTEP_SHARED_MEMORY": shared_memory}, *job)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"library +\S+/mpich/lib/libmpi\.so", done.stdout)


def test_the_other_mpis_launcher_is_refused(env, tiny_model):
    open_mpi = [shutil.which("mpirun"), "--allow-run-as-root", "--oversubscribe"]
    for launcher, program in (
        (open_mpi, OTHER_BUILD / "bin/lockstep"),
        ([env["LOCKSTEP_MPIEXEC"]], PROGRAM),
    ):
        done = run(os.environ, *launcher, "-n", 2, program, "generate", tiny_model, "-p", "Hi")
        assert done.returncode != 0
        assert "use the mpirun of the MPI that Lockstep was built with" in done.stderr


@pytest.mark.parametrize("tests", TESTS)
def test_what_holds_with_open_mpi(env, tests):
    # This build has no CUDA emulator, and the families' stages add nothing about MPI. When a rank
    # dies, `mpiexec` kills the others before they can notice it.
    words = [
        sys.executable,
        "-m",
        "pytest",
        tests,
        "-k",
        "not (gpu or nccl or every_decoder_family or a_death_is_noticed)",
    ]
    subprocess.run(words, cwd=ROOT, env=env, check=True)
