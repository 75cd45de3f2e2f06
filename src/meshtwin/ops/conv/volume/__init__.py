"""`experimental.conv3d`, which shares no host code with the other convolutions."""
