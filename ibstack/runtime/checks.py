"""What `ibstack doctor` runs in an image: `python -m ibstack.runtime.checks [job]`, with the settings on its input."""

from ibstack.runtime.diagnostics.doctor import main

if __name__ == "__main__":
    main()
