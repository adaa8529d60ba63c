"""What `ibstack verify` runs in an image: `python -m ibstack.runtime.verify BYTES`."""

import sys

from ibstack.runtime.diagnostics.transfers import main

if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
