"""The definition files and job scripts: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def asset(name: str) -> Path:
    packaged = PACKAGE / "_assets" / name
    return packaged if packaged.exists() else PACKAGE.parent / name
