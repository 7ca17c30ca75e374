"""The binding of the C++ core."""
