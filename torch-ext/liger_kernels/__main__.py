"""`python -m liger_kernels check`."""

import argparse
import sys

from ._check import command


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m liger_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help=command.__doc__, description=command.__doc__)
    command.add_arguments(check)
    return command.run(check, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
