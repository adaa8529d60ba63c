#!/bin/bash
# Reads pairs of a path and a hint from a client's container, and prints the first hint whose path exists out here.
trap '' INT QUIT
while IFS= read -r -d '' path && IFS= read -r -d '' hint; do
    if [ -e "$path" ] && [ -z "${said:-}" ]; then echo "${said:=$hint}" >&2; fi
done
