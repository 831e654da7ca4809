"""What users do with a bucketed function besides calling it."""
