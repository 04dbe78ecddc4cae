"""The subcommands of `dashtrain`, a file per purpose."""
