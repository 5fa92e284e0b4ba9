"""The torch modules of CT² and L-CoDer. They take and return tensors, and mutate nothing."""
