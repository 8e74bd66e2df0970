"""Compiles CUDA C to PTX on standard output. NVRTC comes only as a library.

Usage: nvrtc.py LIBRARY SOURCE [OPTION...]
"""

import ctypes
import sys
from pathlib import Path


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    if nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)):
        sys.exit(f"nvrtcGet{what}Size failed")
    text = ctypes.create_string_buffer(size.value)
    if nvrtc[f"nvrtcGet{what}"](program, text):
        sys.exit(f"nvrtcGet{what} failed")
    return text.value.decode()


def main(library: str, source: Path, options: list[str]) -> None:
    nvrtc = ctypes.CDLL(library)
    program = ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    ):
        sys.exit("nvrtcCreateProgram failed")
    encoded = [option.encode() for option in [f"--include-path={source.parent}", *options]]
    status = nvrtc.nvrtcCompileProgram(
        program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded)
    )
    # A warning fails too.
    log = fetch(nvrtc, program, "ProgramLog").strip()
    if status or log:
        sys.exit(log or f"nvrtcCompileProgram failed with status {status}")
    print(fetch(nvrtc, program, "PTX").rstrip())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
