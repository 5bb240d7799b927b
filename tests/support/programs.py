"""Running Python programs in processes of their own."""

import subprocess
import sys
import textwrap


def python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


def passes(script, *options):
    """What it printed to stderr. Warnings are errors."""
    done = python("-W", "error", *options, "-c", textwrap.dedent(script))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr
