"""TFRecords that other tools wrote, whose schema is inferred from their content."""
