"""A seeded run of faults under load, which checks every acknowledged event."""
