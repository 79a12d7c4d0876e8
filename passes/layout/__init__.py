"""Choosing a layout for every value, and building the program of one device."""
