"""`python -m planner`, which torchrun can start with `-m`."""

from planner.cli.app import main

if __name__ == "__main__":
    main()
