"""`python -m warmpipe` is `cachectl`."""

from warmpipe.cli import main

if __name__ == "__main__":
    main()
