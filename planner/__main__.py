"""The `planner` program, and `python -m planner`, which torchrun can start with `-m`."""

import sys

from planner.errors import INTERRUPTED


def main() -> None:
    """Loads the commands only once Ctrl-C is handled."""
    try:
        from planner import interrupts

        interrupts.watch()
        from planner.cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
