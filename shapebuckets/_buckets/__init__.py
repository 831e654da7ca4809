"""From sizes to buckets."""
