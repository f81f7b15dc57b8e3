"""``python -m jaxsel``."""

from jaxsel.cli import main

main()
