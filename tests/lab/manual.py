"""The commands and files that the README, the docs and the examples show."""

import re
import shlex
import shutil
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.lab.accounts import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*/*.md"))]
# The pages that every test run follows in the lab, and what their commands print.
QUICK_PAGES = {
    "README.md": ["32 workers ready", "Rechunked 128 maps", "Sum of 256 MiB: 33554432", "Stopped run"],
    "docs/reference/settings.md": ["16GB", "ibstack.yaml, line"],
    "docs/reference/slurm.md": ["--array=0-2", "--nodes=2"],
}


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        """A block whose first line is `# NAME.py` or `# NAME.yaml` is a file that later commands use."""
        match = re.match(r"# ([\w.-]+\.\w+)\n", self.text)
        return match and self.language != "bash" and match[1]

    @property
    def lines(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if line.strip()[:1] not in ("", "#")]


def blocks(page):
    return [Block(token.info, token.content) for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]


def spans(page):
    """Code inside sentences and tables."""
    tokens = MarkdownIt().enable("table").parse(page.read_text())
    return [child.content for token in tokens for child in token.children or () if child.type == "code_inline"]


def ibstack_calls(line):
    """The arguments of each ibstack command in a line of shell."""
    inner = [words for command in re.findall(r"\$\(([^()]*)\)", line) for words in ibstack_calls(command)]
    lexer = shlex.shlex(re.sub(r"\$\([^()]*\)", "$OUTPUT", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if set(word) <= set(lexer.punctuation_chars):
            commands.append([])
        elif commands[-1] or not re.match(r"\w+=|sudo$", word):
            commands[-1].append(word)
    return inner + [command[1:] for command in commands if command[:1] == ["ibstack"]]


# Lines that need more than the lab has. They are parsed all the same, and their tiers test what they do.
_NOT_IN_THE_LAB = re.compile(r"pip install|scripts/|ibstack build|gpus-per-node|--profile|sudo ")


def lab_lines(block):
    return [line for line in block.lines if block.language == "bash" and not _NOT_IN_THE_LAB.search(line)]


def follow(page, session):
    """Type a page's commands in order, with the files that it shows. Returns what they print."""
    shutil.copytree(REPOSITORY / "examples", session.folder / "examples")
    own = {"HOME": session.folder}
    output = ""
    for block in blocks(page):
        if block.file_name:
            session.write(block.file_name, block.text)
        for line in lab_lines(block):
            output += f"$ {line}\n" + session.run("bash", "-ec", line, env=own).stdout
    return output
