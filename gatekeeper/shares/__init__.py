"""Shares: packages of attachments that are frozen when an agent takes them."""
