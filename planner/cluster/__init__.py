"""Devices, node groups and link tiers, and the readers that build them."""
