"""Typical conversion scripts, as baselines. Arguments: SOURCE OUTPUT SIZE raw|compressed."""
