"""`python -m npurt`: the same as the `npurt` command."""

from npurt.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
