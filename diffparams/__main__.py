"""`python -m diffparams`: the demo."""

from diffparams._tools.demo.command import main

if __name__ == "__main__":
    main()
