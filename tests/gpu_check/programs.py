"""The built programs, in a build folder or in a bundle, and how to run them."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

LOCKSTEP = "bin/lockstep"
MODULE = "lib/liblockstep_cuda.so"
EMULATED_MODULE = "lib/liblockstep_cuda_emulated.so"
TRIALS = "lib/lockstep-trials"
PROBES = "tests/ptx_probes"
EMULATED_PROBES = "tests/ptx_probes_emulated"
LIST_GPUS = "tests/list_gpus"
NCCL_PROCESSES = "tests/nccl_processes"
REAL_SIZES = "tests/real_sizes"
BENCHMARK = "bin/cuda_kernels_bench"
# GoogleTest programs whose tests end in /gpu and /emulated.
SUITES = ["tests/kernels_test"]

# A bundle's own dynamic loader. Programs look for their files from there, as /proc/self/exe.
LOADER = "tests/ld.so"
GLIBC = "lib/glibc"


class Failure(Exception):
    """Something is wrong."""


class Skip(Exception):
    """Something cannot be checked here."""


def glibc_version() -> str:
    return (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[-1]


def toolkit_folders() -> list[Path]:
    nvcc = shutil.which("nvcc")
    folders = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).parents[1], "/usr/local/cuda"]
    return [Path(folder) for folder in folders if folder]


def nvidia_library_folders() -> list[Path]:
    """The toolkit's, then those of PyTorch's wheels, which may hold the only NCCL."""
    folders = [toolkit / "lib64" for toolkit in toolkit_folders()]
    for packages in filter(None, sys.path):
        folders += sorted(Path(packages).glob("nvidia/*/lib"))
    return [folder for folder in folders if folder.is_dir()]


class Programs:
    def __init__(self, root: Path, emulate: bool) -> None:
        self.root = root
        self.emulate = emulate
        self.log: list[str] = []
        self.deadline = 0.0
        self.variables: dict[str, str] = {}
        self.on_output: Callable[[], None] = lambda: None
        # The emulator is far slower than a GPU, and often shares its cores.
        self.patience = 10 if emulate else 1
        self.is_bundle = (root / LOADER).exists()
        inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        folders = [root / "lib", *filter(None, inherited), *nvidia_library_folders()]
        self.library_path = ":".join(map(str, folders))

    def allow(self, seconds: float) -> None:
        """Gives the next step its time, and whatever the earlier ones have left of theirs."""
        self.deadline = max(self.deadline, time.monotonic()) + seconds * self.patience

    def command(self, name: str, *arguments: object) -> list[str]:
        if not (self.root / name).exists():
            raise Failure(f"{self.root / name} is not built; build with -DLOCKSTEP_TESTS=ON")
        return [*self._loader(), str(self.root / name), *map(str, arguments)]

    def _loader(self) -> list[str]:
        """The newer of the two C libraries serves both our programs and the host's driver."""
        if not self.is_bundle:
            return []
        own, host = (
            [int(part) for part in version.split(".")]
            for version in ((self.root / GLIBC / "version").read_text(), glibc_version())
        )
        if host > own:
            return []
        path = f"{self.root / GLIBC}:{self.library_path}"
        return [str(self.root / LOADER), "--library-path", path]

    def environment(self) -> dict[str, str]:
        module = self.root / (EMULATED_MODULE if self.emulate else MODULE)
        ours = {"LD_LIBRARY_PATH": self.library_path, "LOCKSTEP_CUDA_MODULE": str(module)}
        if loader := self._loader():
            ours["BUNDLE_LIBRARY_PATH"] = loader[-1]  # See bundle.py.
        return {**os.environ, **ours, **self.variables}

    def run(self, command: Sequence[str], env: dict[str, str] | None = None) -> str:
        """Gives the command's stdout, or raises Failure with the end of what it printed."""
        status, stdout, stderr = self.attempt(command, env)
        if status != 0:
            last = "\n".join((stdout + stderr).strip().splitlines()[-12:])
            raise Failure(f"exit status {status}:\n{last}")
        return stdout

    @contextlib.contextmanager
    def share(self, runs_left: int) -> Iterator[None]:
        """Keeps some of the step's time for later runs, so that one that hangs hides none."""
        deadline = self.deadline
        self.deadline = time.monotonic() + self._seconds_left() * min(1, 3 / (runs_left + 1))
        try:
            yield
        finally:
            self.deadline = deadline

    def attempt(
        self, command: Sequence[str], env: dict[str, str] | None = None
    ) -> tuple[int, str, str]:
        self.log.append("$ " + " ".join(command))
        self.on_output()
        with subprocess.Popen(
            command,
            env=env or self.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=self._seconds_left())
            except subprocess.TimeoutExpired:
                self.log.append("".join(_stop(process)))
                raise Failure("it ran out of time") from None
            except KeyboardInterrupt:
                _stop(process)
                raise
        self.log.append(stdout + stderr)
        return process.returncode, stdout, stderr

    def _seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)


def _stop(process: subprocess.Popen[str]) -> tuple[str, str]:
    """Asks first, so that mpirun takes its ranks with it."""
    os.killpg(process.pid, signal.SIGTERM)
    try:
        return process.communicate(timeout=5)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()
