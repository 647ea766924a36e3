"""What runs in a layer's forward and backward pass, decided once for each kind of call."""
