"""With this folder on PYTHONPATH, real faults happen in Slidewise's processes. `archives.Faults` sets them."""

import ctypes
import errno
import os
import platform
import resource
import struct
import sys
import time
import uuid
from pathlib import Path

ORDERS = Path(os.environ["TEST_FAULTS"])
REACHED = ORDERS / f"{uuid.uuid4().hex}.reached"


def ordered(slide, fault):
    return (ORDERS / f"{slide}.{fault}").exists() or (ORDERS / f"all.{fault}").exists()


def faulty_read(descriptor, length, offset, read=os.pread):
    slide = Path(f"/proc/self/fd/{descriptor}").readlink().stem
    if ordered(slide, "segfault"):
        ctypes.string_at(0)
    if ordered(slide, "killparent"):  # as Ray's memory monitor kills an actor
        os.kill(os.getppid(), 9)
        time.sleep(600)
    if ordered(slide, "freeze"):
        REACHED.touch()
        ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock
    while ordered(slide, "block"):
        REACHED.touch()
        time.sleep(0.05)
    return read(descriptor, length, offset)


def refuse_locks():
    """Have the kernel answer `flock` and `fcntl`'s lock commands as an NFS mount without a lock service does."""
    flock, fcntl = {"x86_64": (73, 72), "aarch64": (32, 25)}[platform.machine()]
    load, jump_if, answer, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.ENOLCK
    steps = [(load, 0, 0, 0), (jump_if, 7, 0, flock), (jump_if, 0, 5, fcntl), (load, 0, 0, 24)]
    steps += [(jump_if, 4 - index, 0, command) for index, command in enumerate((6, 7, 37, 38))]
    steps += [(answer, 0, 0, allow), (answer, 0, 0, refuse)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, seccomp = ctypes.CDLL(None).prctl, 38, 22
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if prctl(no_new_privileges, 1, 0, 0, 0) or prctl(seccomp, 2, program, 0, 0):
        raise OSError("this kernel filters no system calls")


if (ORDERS / "all.nolocks").exists():
    refuse_locks()
if "slidewise.engine.workers.child" in sys.orig_argv:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.pread = faulty_read
