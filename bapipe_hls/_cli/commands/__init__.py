"""The commands, each with its options and its output.

A command imports the heavy parts of the package only when it runs, so that `--help` stays quick.
"""
