"""Padding and trimming, on the host or on the devices, and results that stay padded."""
