"""A plan for people to read: its figures as text, and one HTML page that draws them."""
