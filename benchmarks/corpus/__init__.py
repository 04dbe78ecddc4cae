"""Really trained small networks, healthy or with one planted fault, on which the diagnosis is scored."""
