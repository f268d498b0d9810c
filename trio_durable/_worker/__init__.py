"""Taking executions on and letting them go: claims, slots, quarantine and sweeps."""
