"""The little that suites, runners and results all need."""
