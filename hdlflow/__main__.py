"""`python -m hdlflow`."""

from hdlflow.cli import main

main(prog_name="hdlflow")
