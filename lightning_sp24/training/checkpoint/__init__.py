"""What a run stores, and applying it where no run is going on."""
