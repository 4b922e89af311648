"""Options, recipes and resolved settings."""
