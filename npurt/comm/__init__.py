"""Root info, communicators, launchers and `spawn`. Internal: users reach these through `npurt`."""
