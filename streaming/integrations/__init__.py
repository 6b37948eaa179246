"""Glue for other libraries. Each module imports its library, and only when it is used."""
