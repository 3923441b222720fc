"""`python -m mmserve.launch_server` is `mmserve serve`, under the name that SGLang's users know."""

import sys

from mmserve.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
