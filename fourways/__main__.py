"""The installed command: `fourways oss [flags]`, `python -m fourways compare [flags]` and so on."""

import sys

from fourways import scripts

USAGE = "usage: fourways {ddp,oss,pipeline,dgc,compare} [flags]; each of them has a --help"


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(USAGE)
    name, *flags = sys.argv[1:]
    if name in scripts.STRATEGIES:
        scripts.load(name).main(flags)
    elif name == "compare":
        from fourways import compare

        compare.main(flags)
    elif name in ("-h", "--help"):
        print(USAGE)
    else:
        sys.exit(USAGE)


if __name__ == "__main__":
    main()
