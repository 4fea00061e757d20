"""The benchmark: `experiment` says what to measure, `runner` measures it and `report` writes it out."""
