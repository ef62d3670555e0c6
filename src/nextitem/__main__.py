"""`python -m nextitem`, which is also how `torchrun -m nextitem train` starts."""

from nextitem.cli import main

if __name__ == "__main__":
    main()
