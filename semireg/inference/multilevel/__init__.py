"""Random effects, which are integrated out of the likelihood. docs/multilevel.md gives the outline."""
