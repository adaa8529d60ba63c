"""Conda records the address of each package, and a mirror's address may hold a password."""

import json
import re
import sys
from pathlib import Path

records = Path(sys.prefix, "conda-meta")
for path in records.glob("*.json"):
    record = json.loads(path.read_text())
    if "://" in record.get("url", ""):
        channel = record.pop("url").split("/")[-3]
        path.write_text(json.dumps(record | {"channel": channel}, indent=1))
history = records / "history"
if history.exists():
    history.write_text(re.sub(r"\w+://[^\s/]+/(?:[^\s/]+/)*?(?=[^\s/]+(?:/[^\s/]+)?::)", "", history.read_text()))
