"""Runs `shardwell` on a pseudo-terminal, as a person would."""

import fcntl
import os
import pty
import select
import struct
import termios
import time

from support.shards import Forked

_MAIN_ON_A_TERMINAL = """
import os, sys
sys.stdin = open(os.ttyname(2))
from shardwell_server.cli.main import main
main()
"""


def run_on_terminal(*arguments, answer="", until=None, columns=80, folder=None):
    """Return the command's screen and exit status. It is stopped once `until(screen)` holds."""
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, columns, 0, 0))
    os.write(keyboard, answer.encode())
    process = Forked(
        list(map(str, arguments)),
        os.environ | {"TERM": "xterm", "COLUMNS": str(columns)},
        [os.ttyname(terminal)] * 2,
        folder,
        _MAIN_ON_A_TERMINAL,
    )
    screen, deadline = b"", time.monotonic() + 60
    try:
        while process.poll() is None or select.select([keyboard], [], [], 0.05)[0]:
            assert time.monotonic() < deadline, screen[-2000:].decode()
            if select.select([keyboard], [], [], 0.05)[0]:
                screen += os.read(keyboard, 4096)
            if until and until(screen.decode(errors="replace")):
                process.terminate()
                until = None
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)
    assert b"Traceback" not in screen, screen.decode()
    return screen.decode(), process.poll()


def on_terminal(url, *arguments, answer="n\n"):
    """Run a command on the cluster at `url`. Return whether it asked, and its exit status."""
    screen, status = run_on_terminal(*arguments, "--url", url, answer=answer)
    return "[y/N]" in screen, status
