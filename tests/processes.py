"""Runs source in a new process, as a service that has just started would."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path


def start(source, *arguments, **environment):
    folders = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": folders} | environment
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def answer(process):
    """The JSON that it prints last."""
    output, errors = process.communicate("\n")
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def run(source, *arguments, **environment):
    return answer(start(source, *arguments, **environment))
