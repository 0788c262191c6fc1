"""Follows a page of the manual as a reader would: saves its files, runs its commands and programs, and checks output.

| Block | What is done |
|---|---|
| `sh` | Each line is run. `impasto` runs in this process, except for `serve`. Installing is left out |
| `python` | It is run, with the names that the page's earlier programs defined |
| `text` | Each line must be in the output of the block before. `...` matches anything, and a decimal any other |
| Any other | It is saved under the name that the paragraph before it gives, in "Save this as `NAME`" |
"""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from helpers import ROOT
from serving import Server, wait_for

# The pages that a reader follows from top to bottom. tests/e2e/test_recipes.py has a test for each.
GUIDES = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/recipes/*.md"))]

# Commands that install software or change the system, which a test must not run.
_NOT_RUN = ("make ", "pip ", "python3 -m venv ", "source .venv/", "sudo ")
_BLOCK = re.compile(r"((?:.+\n)*)\n```(\w*)\n((?s:.*?))```\n")  # with the paragraph before it


class Reader:
    """Follows pages in the working directory. A server that a page starts runs until the reader is closed."""

    def __init__(self, cli, capsys, device="cpu"):
        self._cli, self._capsys, self.device = cli, capsys, device
        self._assignments, self._names, self._exits = [], {}, ExitStack()
        self.output = ""  # of all the blocks so far
        self.server = None

    def follow(self, page, changes=None):
        """Follow a page. `changes` maps a regular expression to what replaces it, and each must match somewhere."""
        text = (ROOT / page).read_text()
        for pattern, replacement in (changes or {}).items():
            text, count = re.subn(pattern, replacement, text)
            assert count, f"{page} no longer has {pattern}"
        steps, printed = _BLOCK.findall(text), ""
        assert len(steps) == text.count("```") / 2 > 0
        for paragraph, language, code in steps:
            code = re.sub(r":30000\b", f":{self.server.port}", code) if self.server else code
            if language == "text":
                assert_shown(code, printed)
            elif language in ("sh", "python"):
                printed = self._run_commands(code) if language == "sh" else self._run_program(code)
                self.output += printed
            else:
                name = re.search(r"[Ss]ave\s+this\s+as\s+`(.+?)`", paragraph)
                assert name, f"{page} does not say what to do with:\n{code}"
                Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(name[1]).write_text(code)

    def close(self):
        self._exits.close()

    def _run_program(self, code):
        self._capsys.readouterr()
        exec(code, self._names)
        return self._capsys.readouterr().out

    def _run_commands(self, code):
        return "".join(map(self._run_command, code.replace("\\\n", " ").splitlines()))

    def _run_command(self, line):
        if unit := re.fullmatch(r"sudo systemctl enable --now (\w+)", line):
            return self._start_unit(Path(f"{unit[1]}.service").read_text())
        if line.startswith(_NOT_RUN):
            return ""
        if re.match(r"\w+=|source ", line):
            self._assignments.append(line)
            return ""
        if not line.startswith("impasto "):
            return self._bash(line)
        command, *words = self._bash(rf"printf '%s\0' {line.removeprefix('impasto ')}").split("\0")[:-1]
        if command == "serve":
            return self._serve(words)
        run = self._cli(command, *words, *([] if command == "info" else ["--device", self.device]))
        assert run.status == 0, (line, run.err)
        return run.err + run.out

    def _start_unit(self, unit):
        """Start the server of a systemd unit, with the files that are in the working directory."""
        settings = dict(re.findall(r"(?m)^(\w+)=(.*)", unit.replace("\\\n", " ")))
        variables = Path(Path(settings["EnvironmentFile"]).name).read_text().splitlines()
        program, command, *words = shlex.split(settings["ExecStart"])
        assert (Path(program).name, command) == ("impasto", "serve")
        return self._serve(words, dict(line.split("=", 1) for line in variables))

    def _serve(self, words, env=None):
        self.server = self._exits.enter_context(Server(Path.cwd(), *words, env=env, device=self.device))
        wait_for(lambda: "Serving " in self.server.log, "the server to give its address")
        return self.server.log

    def _bash(self, line):
        script = "\n".join([*self._assignments, line])
        run = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True)
        assert run.returncode == 0, (line, run.stderr)
        return run.stdout


def assert_shown(expected, printed):
    for line in expected.splitlines():
        pattern = re.sub(r"\d+\\\.\d+", r"\\d+\\.\\d+", ".*".join(map(re.escape, line.split("..."))))
        assert re.search(pattern, printed), f"the page shows:\n{line}\nbut the output was:\n{printed}"
