"""The command that tokenizes files by hand. The work is done in `jobs.data`."""
