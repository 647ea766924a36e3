"""The state of each converted weight, where its values live, and what a run does to them."""
