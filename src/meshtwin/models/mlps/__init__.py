"""Running only a model's gated MLPs on a mesh."""
