"""From files and flags to a Spec, and the files that `ibstack init` writes."""
