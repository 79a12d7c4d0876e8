"""What every layer uses: errors, places in a program's text, units and files."""
