"""Starts a Type=notify unit as systemd would, and stops it: service_manager.py UNIT DROP_IN...

It follows ExecStart= and SystemCallFilter=, and prints the main pid, the pid that said READY=1, the
service's children, and its exit code.
"""

import ctypes
import json
import os
import shlex
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

ALLOW, KILL_PROCESS = 0x7FFF0000, 0x80000000


def settings(name: str) -> list[str]:
    text = "\n".join(Path(path).read_text() for path in sys.argv[1:]).replace("\\\n", " ")
    return [line.partition("=")[2] for line in text.splitlines() if line.startswith(f"{name}=")]


def system_calls(name: str) -> set[str]:
    if not name.startswith("@"):
        return {name}
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
    members = [line.strip() for line in listing.splitlines()[1:]]
    return {
        call for member in members if member and member[0] != "#" for call in system_calls(member)
    }


def allowed_calls() -> set[str]:
    allowed: set[str] = set()
    for value in settings("SystemCallFilter"):
        calls = {call for name in value.lstrip("~").split() for call in system_calls(name)}
        allowed = allowed - calls if value.startswith("~") else allowed | calls
    return allowed


def confine(allowed: set[str]) -> None:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(ctypes.c_uint(KILL_PROCESS)))
    for number in {library.seccomp_syscall_resolve_name(name.encode()) for name in allowed}:
        library.seccomp_rule_add(rules, ALLOW, number, 0)
    assert library.seccomp_load(rules) == 0


def main() -> None:
    allowed = allowed_calls()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        notify.bind(os.path.abspath("notify"))
        notify.settimeout(100)
        service = subprocess.Popen(
            shlex.split(settings("ExecStart")[-1]),
            env={
                "NOTIFY_SOCKET": notify.getsockname(),
                "PATH": "/usr/bin:/bin",
                "HOME": "/nonexistent",
            },
            stdout=sys.stderr,
            preexec_fn=lambda: confine(allowed),  # noqa: PLW1509
        )
        try:
            message = b""
            while b"READY=1" not in message:
                message, [(_, _, sender)], _, _ = notify.recvmsg(4096, socket.CMSG_SPACE(12))
            children = Path(f"/proc/{service.pid}/task/{service.pid}/children")
            facts = {"pid": service.pid, "ready_pid": struct.unpack("3i", sender)[0]}
            facts["children"] = len(children.read_text().split()) if children.exists() else 0
        finally:
            service.send_signal(signal.SIGTERM)
        print(json.dumps({**facts, "code": service.wait()}))


if __name__ == "__main__":
    main()
