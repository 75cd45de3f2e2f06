"""How far a model's predictions move from float32's."""
