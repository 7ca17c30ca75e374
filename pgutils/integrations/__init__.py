"""pgutils inside other tools. Each module imports its tool, so none is imported here."""
