"""From options, dataset and devices to a training plan, without importing a framework."""
