"""How the ranks talk about gradients, as opposed to sending them."""
