"""State: the mesh device, tensors and their memory, semaphores, hazards, traces, the profile and the settings."""
