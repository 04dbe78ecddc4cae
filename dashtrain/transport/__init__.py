"""Between a job and a server: the address, the form of a batch on the wire, and the client."""
