"""Install what the demo needs into `.venv`, and run it. Arguments go to `dashtrain demo`.

python scripts/demo.py --recorded   # shows a recording, and installs no torch
python scripts/demo.py              # trains the networks live
"""

import sys

from environment import Environment

if __name__ == "__main__":
    environment = Environment()
    if "--recorded" in sys.argv:
        environment.install_without_extras()
    else:
        environment.install("demo")
    environment.become("dashtrain", "demo", *sys.argv[1:])
