"""Where the `vlmprep` command starts."""

from vlmprep.process import exit_on_interrupt


def main() -> None:
    exit_on_interrupt()  # This comes first, as importing the commands takes long enough for a Ctrl-C.
    from vlmprep import cli

    cli.main()


if __name__ == "__main__":
    main()
