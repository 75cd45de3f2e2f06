"""The DRAM prefetcher, which feeds ring matmuls."""
