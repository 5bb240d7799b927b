"""Where the `gemmsmith` command starts."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from gemmsmith.hosts import running

        return running.main(sys.argv[2:])
    # An import can swallow KeyboardInterrupt. There is nothing to tidy yet, so Ctrl-C just kills.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from gemmsmith import cli

    cli.main()


if __name__ == "__main__":
    main()
