"""Runs action lists over stages and links, whatever devices the stages are on."""
