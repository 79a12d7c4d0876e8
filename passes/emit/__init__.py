"""From the program of one device to Python source."""
