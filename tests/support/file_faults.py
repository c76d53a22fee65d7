"""The environment that loads file_faults.cc, which says what each fault does."""

from tests.support.program import BUILD


def fault(kind, folder, at=0):
    return {
        "LD_PRELOAD": str(BUILD / "tests" / "libfile_faults.so"),
        "FAULT": kind,
        "FAULT_FOLDER": str(folder),
        "FAULT_AT": str(at),
    }
