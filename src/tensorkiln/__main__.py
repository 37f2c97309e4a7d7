"""`python -m tensorkiln` is the `tensorkiln` command."""

from tensorkiln.cli import main

main()
