"""The installed command: `fourways oss [flags]`, `python -m fourways compare [flags]` and so on."""

import importlib
import sys

USAGE = "usage: fourways {ddp,oss,pipeline,dgc,compare} [flags]; each of them has a --help"


def main() -> None:
    name, *flags = sys.argv[1:] or [""]
    if name in ("ddp", "oss", "pipeline", "dgc", "compare"):
        module = "support.compare" if name == "compare" else f"train_{name}"
        importlib.import_module(f"fourways.{module}").main(flags)
    elif name in ("-h", "--help"):
        print(USAGE)
    else:
        sys.exit(USAGE)


if __name__ == "__main__":
    main()
