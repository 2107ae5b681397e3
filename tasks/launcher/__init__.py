"""Turns a NeMo-Framework-Launcher `conf/` folder into a run file and a cluster file."""
