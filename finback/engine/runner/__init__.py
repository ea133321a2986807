"""Running steps on one rank's device."""
