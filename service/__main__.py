"""The `shapebuckets` command, which is installed whether or not its dependencies are."""

import sys


def main() -> None:
    try:
        from .cli import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(
            f"shapebuckets: this command needs the [service] extra ({error.name} is missing). "
            'In a checkout, run: pip install ".[service]"'
        )


if __name__ == "__main__":
    main()
