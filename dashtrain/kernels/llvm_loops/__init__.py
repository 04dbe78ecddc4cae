"""The loops over float32 values on the CPU. They are written in `language`, and run by `compiling`."""
