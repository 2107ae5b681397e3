"""The commands that check a node by hand. The work is done in `jobs.validate`."""
