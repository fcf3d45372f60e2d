"""Boards, and the chains that users make of them."""
