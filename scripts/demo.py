"""Install what the demo needs into `.venv`, and run it. Arguments go to `dashtrain demo`."""

import sys

from environment import Environment

if __name__ == "__main__":
    environment = Environment()
    environment.install("demo")
    environment.become("dashtrain", "demo", *sys.argv[1:])
