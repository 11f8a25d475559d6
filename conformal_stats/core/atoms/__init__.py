"""The responses that would tie with each score, and the searches among them."""
