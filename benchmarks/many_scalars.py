"""Logging 200 scalars in every step: the CPU time of all threads until everything is on disk."""

from benchmarks.measuring import arguments
from benchmarks.scalars import compare


def main() -> None:
    scale, folder = arguments()
    compare("200 scalars a step", folder, scale, steps=round(500 * scale), names=200)


if __name__ == "__main__":
    main()
