"""Run the command line in this process, as a shell would."""

import contextlib
import io
import json
import logging
import shlex
import signal
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from unalike.cli.app import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def unalike(line):
    out, err, log = io.StringIO(), io.StringIO(), logging.getLogger("unalike")
    with (
        mock.patch.object(sys, "argv", ["unalike", *shlex.split(line)]),
        mock.patch.multiple(log, handlers=[], propagate=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code or 0
    return Result(status, out.getvalue(), err.getvalue())


def started(line, **options):
    """The command in a process of its own, which heeds Ctrl-C even if the tests' shell does not."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen([sys.executable, "-m", "unalike", *shlex.split(line)], **options)
    finally:
        signal.signal(signal.SIGINT, before)
