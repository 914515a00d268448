import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
CC = os.environ.get("CC", "cc")
STRICT = ["-Wall", "-Wextra", "-Werror"]
PLAIN_POSIX = "-DTARENA_PLAIN_POSIX"


def output_of(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def symbols(*arguments):
    """The names that `nm` lists."""
    lines = output_of("nm", "--portability", *arguments).splitlines()
    return {line.split()[0] for line in lines if " " in line}


def install_library(folder, source=CSRC):
    """Build the library as docs/c.md says, and give the folder that it is installed in."""
    output_of("cmake", "-S", source, "-B", folder / "build", "-DCMAKE_C_FLAGS=-Werror")
    output_of("cmake", "--build", folder / "build")
    output_of("cmake", "--install", folder / "build", "--prefix", folder / "installed")
    return folder / "installed"
