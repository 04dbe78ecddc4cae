"""Install what the demo needs into `.venv`, and run it. Arguments go to `dashtrain demo`."""

import sys

import environment

if __name__ == "__main__":
    environment.install("demo")
    environment.become("dashtrain", "demo", *sys.argv[1:])
