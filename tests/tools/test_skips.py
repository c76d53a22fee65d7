"""The check of skips, on reports that pytest and CTest write."""

import subprocess
import sys

import pytest

from tests.support.program import ROOT

REASONS = [("this chip has no AVX2", 0), ("chromium is not installed", 1)]


def check(report):
    command = [sys.executable, ROOT / "tests/tools/skips.py", report]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("source", "words", "status"),
    [
        *((f"def test_a(): pytest.skip({reason!r})", reason, status) for reason, status in REASONS),
        ("pytest.importorskip('absent_module')", "absent_module", 1),
        ("", "no test ran", 1),
    ],
)
def test_pytest(tmp_path, source, words, status):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "--disable-plugin-autoload"]
    subprocess.run(command, cwd=tmp_path, check=False)
    result = check(tmp_path / "report.xml")
    assert (result.returncode, words in result.stdout) == (status, bool(status))


@pytest.mark.parametrize(
    ("name", "reason", "status"),
    [
        *(("Area.Case", reason, status) for reason, status in REASONS),
        ("Devices/Area.Case/gpu", "there is no driver", 0),
        ("Devices/Area.Case/emulated", "the module is not built", 1),
    ],
)
def test_ctest(tmp_path, name, reason, status):
    """The test prints what GoogleTest would."""
    (tmp_path / "CTestTestfile.cmake").write_text(
        f'add_test({name} printf "[ RUN ] a\\\\na.cc:1: Skipped\\\\n{reason}\\\\n[ SKIPPED ] a")\n'
        f"set_tests_properties({name} PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)\n"
    )
    subprocess.run(["ctest", "--output-junit", "report.xml"], cwd=tmp_path, check=True)
    result = check(tmp_path / "report.xml")
    assert (result.returncode, reason in result.stdout) == (status, bool(status))
