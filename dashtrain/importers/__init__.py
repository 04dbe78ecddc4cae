"""Other programs' logs as records: a file per format, and DL4J's live stream."""
