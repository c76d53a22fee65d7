"""cmake/SourcePackage.cmake, against a package index on loopback."""

import functools
import hashlib
import http.server
import os
import subprocess
import tarfile
import threading

import pytest

from tests.support.program import ROOT

# The index has nothing that could build it, and its own code leaves a mark if it is run.
PACKAGE = {
    "kept": "hello",
    "PKG-INFO": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
    "pyproject.toml": '[build-system]\nrequires = ["maker"]\nbuild-backend = "maker.build"',
    "setup.py": 'import os, pathlib; pathlib.Path(os.environ["XDG_CACHE_HOME"], "ran").touch()',
}


@pytest.fixture
def index(tmp_path):
    """Its address. It serves tmp_path, with demo-1.0.tar.gz behind a relative link."""
    with tarfile.open(tmp_path / "demo-1.0.tar.gz", "w:gz") as archive:
        for name, text in PACKAGE.items():
            (tmp_path / name).write_text(text)
            archive.add(tmp_path / name, f"demo-1.0/{name}")
    (tmp_path / "simple/demo").mkdir(parents=True)
    links = '<a href="demo-1.0-py3-none-any.whl"></a><a href="../../demo-1.0.tar.gz"></a>'
    (tmp_path / "simple/demo/index.html").write_text(links)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}/simple/"
        server.shutdown()


def fetch(folder, digest=None, archive="", **env):
    """Gives CMake's complaint, and whether the package was unpacked."""
    digest = digest or hashlib.sha256((folder / "demo-1.0.tar.gz").read_bytes()).hexdigest()
    (folder / "fetch.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/SourcePackage.cmake")\n'
        f'set(COPY "{archive}")\nlockstep_source_package(demo VERSION 1.0 SHA256 {digest}\n'
        "BACKEND maker ARCHIVE_VARIABLE COPY FOLDER_VARIABLE FOLDER KEEP kept)"
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env = inherited | {"XDG_CACHE_HOME": str(folder), "PIP_DISABLE_PIP_VERSION_CHECK": "1"} | env
    command = ["cmake", "-P", "fetch.cmake"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return " ".join(done.stderr.split()), (folder / "lockstep/demo-1.0/kept").exists()


def test_the_index_in_pips_configuration(tmp_path, index):
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index}\n")
    assert fetch(tmp_path, PIP_CONFIG_FILE=str(tmp_path / "pip.conf")) == ("", True)
    assert not (tmp_path / "ran").exists()


def test_a_wrong_hash_runs_nothing_and_leaves_nothing(tmp_path, index):
    complaint, _ = fetch(tmp_path, digest="0" * 64, PIP_INDEX_URL=index)
    assert "DO NOT MATCH THE HASHES" in complaint
    assert not (tmp_path / "ran").exists()
    complaint, _ = fetch(tmp_path, digest="0" * 64, archive=tmp_path / "demo-1.0.tar.gz")
    assert "SHA-256" in complaint
    assert not list((tmp_path / "lockstep").iterdir())


def test_a_local_copy_serves_when_the_index_does_not(tmp_path, index):
    complaint, unpacked = fetch(tmp_path, PIP_INDEX_URL=index + "missing")
    assert not unpacked
    assert "COPY to a copy" in complaint
    assert "secret" not in complaint
    copy = tmp_path / "demo-1.0.tar.gz"
    assert fetch(tmp_path, archive=copy, PIP_INDEX_URL=index + "missing") == ("", True)
