"""What convolutions and pools share: windows, their cores, the padded image, and strips."""
