"""AdamW and Muon, the code that applies any optax transformation, and the learning-rate schedules."""
