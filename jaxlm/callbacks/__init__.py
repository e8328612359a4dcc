"""What happens between steps. jaxlm's own callbacks are given to the trainer as a user's are."""
