"""Passes on the program of one device."""
