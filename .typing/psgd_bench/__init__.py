"""Gives the folders their installed names, for type checkers and import-linter."""
