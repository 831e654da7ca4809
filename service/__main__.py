"""The `shapebuckets` command, which is installed whether or not its dependencies are."""

import sys


def main() -> None:
    try:
        from .cli import run

        run()
    except ModuleNotFoundError as error:
        extra = "ray" if error.name == "ray" else "service"
        sys.exit(
            f"shapebuckets: this command needs the [{extra}] extra ({error.name} is missing). "
            f'In a checkout, run: pip install ".[{extra}]"'
        )


if __name__ == "__main__":
    main()
