"""The ops of Mamba's state-space block."""
