"""Named transforms of whole batches on the device, with static shapes."""
