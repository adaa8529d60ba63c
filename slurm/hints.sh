#!/bin/bash
# Reads pairs of a path and a hint from a client's container, and prints each hint whose path exists out here.
trap '' INT QUIT
while IFS= read -r -d '' path && IFS= read -r -d '' hint; do
    if [ -e "$path" ] && [ "$hint" != "${last:-}" ]; then echo "$hint" >&2 && last=$hint; fi
done
