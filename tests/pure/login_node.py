"""The command line in this process, for a user with no settings and no Slurm but what a test gives."""

import json
import os
import shlex
import sys
import textwrap
from typing import NamedTuple

from ibstack.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class LoginNode:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        for name in [name for name in os.environ if name.startswith(("IBSTACK_", "SBATCH_", "XDG_", "JUPYTER_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(folder / "home"))
        monkeypatch.setenv("PATH", str(folder / "bin"))
        monkeypatch.setenv("IBSTACK_SITE_CONFIG", str(self.write("site.yaml", "")))
        monkeypatch.chdir(folder)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def program(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n").chmod(0o755)

    def replay_slurm(self, *, config="", partitions="", nodes="", qos="", associations="", queue=""):
        """Stand-ins that print saved answers. Their sbatch accepts everything, and notes its arguments."""

        def answer(text):
            return f"printf %s {shlex.quote(text)}"

        self.program("scontrol", f'case "$*" in *config) {answer(config)} ;; *) {answer(partitions)} ;; esac')
        self.program("sacctmgr", f'case "$*" in *qos) {answer(qos)} ;; *) {answer(associations)} ;; esac')
        self.program("sinfo", answer(nodes))
        self.program("squeue", answer(queue))
        self.program("sbatch", 'echo "$@" >>sbatch.calls')

    def ibstack(self, *words):
        self._monkeypatch.setattr(sys, "argv", ["ibstack", *map(str, words)])
        status = 0
        try:
            main()
        except SystemExit as end:
            status = end.code
        return Result(status, *self._capsys.readouterr())

    def json(self, *words):
        result = self.ibstack(*words, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    def settings(self, content, *words):
        self.write("ibstack.yaml", content)
        return self.json("config", *words)

    def refusal(self, *words):
        result = self.ibstack(*words)
        assert (result.status, result.out) == (2, ""), result
        assert (result.err.count("Error:"), result.err.count("Hint:")) == (1, 1), result.err
        return result.err
