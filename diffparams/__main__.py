"""`python -m diffparams`: the demo."""

from diffparams._demo.command import main

if __name__ == "__main__":
    main()
