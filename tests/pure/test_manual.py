"""Every command that the manual, the examples, the help and the hints show is one that the command line takes."""

import ast
import re
import subprocess
import sys

import pytest
import typer
import yaml

from ibstack.cli.main import app
from ibstack.core.settings.spec import KEYS
from ibstack.host.settings import layers
from tests.lab.accounts import REPOSITORY
from tests.lab.manual import PAGES, blocks, ibstack_calls, spans
from tests.pure.login_node import LoginNode

ROOT = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


def verbs(command=ROOT, path=()):
    for name, child in getattr(command, "commands", {}).items():
        yield (*path, name), child
        yield from verbs(child, (*path, name))


def parse(words, *, whole):
    """As the real command line does, short of acting. A mention in a sentence may lack arguments, or have NAME."""
    command, words = ROOT, list(words)
    while words and words[0] in getattr(command, "commands", {}):
        command = command.commands[words.pop(0)]
    if hasattr(command, "commands") or not whole:
        assert not (hasattr(command, "commands") and words) or words[0].startswith("-"), f"no verb {words[0]}"
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)} | {"--help"}
        own = words[: next((n for n, word in enumerate(words) if word == "--" or word.endswith(".py")), len(words))]
        assert {word.partition("=")[0] for word in own if word.startswith("--")} <= flags
        return
    given = command.make_context(command.name, words).params
    values = {path: given.get(f"key_{path.replace('.', '_')}") for path in KEYS}
    layers.check({path: value for path, value in values.items() if value not in (None, [], ())}, "flags")
    for key, _, value in (assignment.partition("=") for assignment in given.get("assignments") or ()):
        KEYS[key].kind.read(value) if key in KEYS else layers.check({key: value}, "--set")


@each_page
def test_commands_parse(page):
    for line in (line for block in blocks(page) if block.language in ("bash", "sh", "console") for line in block.lines):
        for words in ibstack_calls(line.removeprefix("$ ")):
            print(line)
            parse(words, whole="--help" not in words and not any("$" in word for word in words))
    for span in (span for span in spans(page) if re.match(r"ibstack [a-z-]", span)):
        print(span)
        parse(span.split()[1:], whole=False)


@each_page
def test_settings_load_and_python_compiles(page, node):
    for block in blocks(page):
        if block.language == "python":
            ast.parse(block.text)
        elif block.language == "yaml" and block.file_name in (None, False, "ibstack.yaml", "config.yaml"):
            node.write("ibstack.yaml", re.sub(r"\$(\w+)", r"\1", block.text))
            for profile in [None, *yaml.safe_load(block.text).get("profiles", ())]:
                node.json("config", *(["--profile", profile] if profile else []))


def test_commands_in_hints_and_examples_parse():
    sources = [*(REPOSITORY / "ibstack").rglob("*.py"), *(REPOSITORY / "examples").glob("*.*")]
    mentions = [text for file in sources for text in re.findall(r"`ibstack ([a-z][^`\n]*)`", file.read_text())]
    shown = [
        text
        for file in sources
        if "examples" in file.parts
        for text in re.findall(r"ibstack ((?:run|submit) -.*)", file.read_text())
    ]
    assert mentions and shown
    for text in mentions + shown:
        print(text)
        parse(text.split(), whole=text in shown)


@pytest.mark.parametrize("path", [path for path, _ in verbs()], ids=" ".join)
def test_each_verbs_help_has_an_example_that_parses(node, path):
    text = node.ibstack(*path, "--help").out
    example = re.search(r"(?s)Example: (.*?)\n\n", text)
    assert example, text
    (words,) = ibstack_calls(" ".join(example[1].split()))
    assert tuple(words[: len(path)]) == path
    parse(words, whole=True)
    assert text.isascii() and "\x1b" not in text


def test_submits_help_begins_with_the_common_options(node):
    sections = dict(re.findall(r"(?ms)^(\w[^\n]*):\n(.*?)(?:\n\n|\Z)", node.ibstack("submit", "--help").out))
    flags = {name: re.findall(r"(?m)^  (?:-h, )?(--[\w-]+)", text) for name, text in sections.items()}
    assert (next(iter(flags)), flags["Common options"][0]) == ("Common options", "--workers")
    assert len(flags["Common options"]) <= 12
    assert flags["Other options"] == ["--json", "--help"]


def test_the_manual_builds_as_a_site_with_search_and_no_broken_link(tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "scripts/manual", tmp_path], check=True)
    assert "idle_timeout" in (tmp_path / "search/search_index.json").read_text()


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_generated_references_are_current():
    subprocess.run([sys.executable, REPOSITORY / "scripts/reference", "--check"], check=True)


def test_the_chart_shows_the_measured_ratios():
    subprocess.run([sys.executable, REPOSITORY / "scripts/chart", "--check"], check=True)


def test_the_2560_worker_example_fills_20_nodes_of_252_gb(node):
    nodes = f"big|256|{252 * 10**9 // 2**20}|21|(null)|(null)"
    node.replay_slurm(partitions="PartitionName=big Default=YES", nodes=nodes)
    plan = node.json("submit", "--dry-run", "--config", REPOSITORY / "examples/2560-workers.yaml")
    assert (plan["workers"], plan["nodes"]) == (2560, 20)
    assert {"--array=0-19", "--cpus-per-task=256", "--mem=239770M", "--exclusive"} <= set(plan["jobs"][1]["argv"])
