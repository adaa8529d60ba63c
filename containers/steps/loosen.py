"""`loosen.py FILE COMMAND...` runs an installer, and eases the pins in FILE that it complains of until it succeeds.

With no arguments, it lists what each of those has become.
"""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

NOTES = Path(os.environ["TMPDIR"], "loosened.json")
# A solver lists the requests that it cannot meet at the left edge of its tree.
OF_CONDA = r"(?m)^\s{0,4}[├└]─ ([\w.-]+)|nothing provides requested ([\w.-]+)"
OF_PIP = r"No matching distribution found for ([\w.-]+)|The user requested ([\w.-]+)[=<>~]|Failed building wheel for ([\w.-]+)"
IS_ABSENT = r"(?m)─ {0}\b[^\n]*does not exist|No matching distribution found for {0}\b"


def name_of(text: str) -> str:
    match = re.match(r"(?:[\w-]+::)?(\w[\w.-]*)", text)
    return re.sub(r"[-_.]+", "-", match[1]).lower() if match else ""


def eased(line: str, output: str, is_conda: bool) -> str:
    """First without its build, then without its version, and then left out if there is none at all."""
    if is_conda and (match := re.fullmatch(r"([^=\s]+)\s*=+([^=\s]+)[=\s]\S+", line)):
        return f"{match[1]}=={match[2]}"
    bare = re.split(r"[\s=<>!~;@]", line)[0]
    if bare != line:
        return bare
    return "" if re.search(IS_ABSENT.format(re.escape(bare)), output) else line


def install(file: Path, command: list[str]) -> int:
    is_conda = file.name == "conda.txt"
    notes = json.loads(NOTES.read_text()) if NOTES.exists() else {}
    while True:
        answer = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        names = ["".join(groups) for groups in re.findall(OF_CONDA if is_conda else OF_PIP, answer.stdout)]
        if not names and not is_conda and "subprocess" in answer.stdout:  # Its source did not build.
            names = re.findall(r"Collecting ([\w.-]+)", answer.stdout)[-1:]
        blamed, lines = set(map(name_of, names)), file.read_text().splitlines()
        # What does not exist goes first: it may be the only reason why others conflict.
        absent = [
            line
            for line in lines
            if re.search(IS_ABSENT.format(re.escape(re.split(r"[\s=<>]", line)[0])), answer.stdout)
        ]
        suspects = [line for line in absent if name_of(line) in blamed] or [
            line for line in lines if name_of(line) in blamed
        ]
        new = [eased(line, answer.stdout, is_conda) if line in suspects else line for line in lines]
        if answer.returncode == 0 or new == lines:
            print(answer.stdout)
            return answer.returncode
        for old in (old for old, line in zip(lines, new, strict=True) if old != line):
            notes.setdefault(name_of(old), old)
        NOTES.write_text(json.dumps(notes))
        file.write_text("".join(f"{line}\n" for line in new if line))


def report() -> None:
    records = [json.loads(path.read_text()) for path in Path(sys.prefix, "conda-meta").glob("*.json")]
    now = {name_of(package.name): package.version for package in distributions()}
    now |= {name_of(record["name"]): f"{record['version']}={record['build']}" for record in records}
    for name, old in sorted(json.loads(NOTES.read_text()).items()) if NOTES.exists() else ():
        print(
            f"ibstack-step: Loosened {old} to {now[name]}"
            if name in now
            else f"ibstack-step: Left out {old}, which does not exist"
        )


sys.exit(install(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else report())
