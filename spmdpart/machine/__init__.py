"""Hardware profiles, and the one model of time and memory."""
