"""What stages cost on FPGAs: quick estimates for the search, and exact figures for a design."""
