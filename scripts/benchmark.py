"""Install dashtrain and its peers into `benchmarks/.venv`, and run the benchmarks. `--help` lists them."""

import sys

from environment import Environment

if __name__ == "__main__":
    environment = Environment("benchmarks/.venv")
    environment.install("benchmark")
    environment.become("benchmarks", *sys.argv[1:])
