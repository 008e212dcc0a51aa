"""The race checker. Internal: `NPURT_CHECK` turns it on and off."""
