"""Which examples a run and its `--init_from` ancestors trained on, so that no score has them."""
