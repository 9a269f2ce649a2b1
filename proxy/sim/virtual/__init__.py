"""The real scheduler and scripts, with modelled engines and a virtual clock."""
