"""The suite file: from YAML to checked settings."""
