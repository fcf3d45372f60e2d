"""Checks a kernel's source against the rules of synthesis."""
