"""The reference's examples run, and every page's links lead somewhere. test_recipes.py follows the other pages."""

import re
import shlex
import subprocess

import pytest
from manual import GUIDES

from impasto.options import RECORDED

from helpers import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = [page for page in PAGES if page not in GUIDES]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("impasto ")]


def exported_variables(page):
    lines = re.findall(r"(?m)^export (\w+)=(.*)", "".join(blocks(page, "sh")))
    return {name: subprocess.check_output(["sh", "-c", f"printf %s {value}"], text=True) for name, value in lines}


def needs_no_download(words):
    return words[0] != "serve" and (words == ["info"] or any(w == "demo" or "examples/" in w for w in words))


def is_quick(words):
    return words[0] != "tune" and not {"--cache-plan", "--enable-cfg-parallel"} & set(words)


@pytest.fixture
def checkout(cli, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=f"{page.name}-{n}") for page in REFERENCE for n, code in enumerate(blocks(page, "python"))],
)
@pytest.mark.long
def test_a_program_runs_and_prints_or_writes(code, checkout, tmp_path, capsys):
    exec(code, {})
    assert capsys.readouterr().out or [*tmp_path.rglob("*.png"), *tmp_path.rglob("*.wav")]


@pytest.mark.parametrize("only_quick", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["quick", "all"])
@pytest.mark.parametrize("page", [*filter(commands, REFERENCE)], ids=lambda page: page.name)
def test_commands_run_or_at_least_have_their_flags(page, only_quick, checkout, cli, monkeypatch):
    for words in commands(page):
        with monkeypatch.context() as patch:
            for name, value in exported_variables(page).items():
                patch.setenv(name, value)
            if not needs_no_download(words) or (only_quick and not is_quick(words)):
                words = ["demo" if word == "MODEL" else word for word in words]
                for name in ("cli.main._dispatch", "cli.main._exec_in_worker_python", "server.main.serve"):
                    patch.setattr(f"impasto.{name}", lambda *args: None)
                for name in ("check._report", "bench._compare", "bench._load_test"):
                    patch.setattr(f"impasto.cli.{name}", lambda *args: 0)
            run = cli(*words)
        assert run.status == 0, (words, run.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([\w/-]+\.md)\)", index.read_text())}
    assert listed == set(ROOT.glob("docs/**/*.md")) - {index}


def test_the_recorded_options_are_listed():
    section = (
        (ROOT / "docs/reference/loading.md").read_text().partition("## Reproducing an output")[2].partition("\n## ")[0]
    )
    assert set(re.findall(r"`(\w+)`", section)) == set(RECORDED)
