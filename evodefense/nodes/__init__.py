"""The five steps of the defense, and the loop that joins them."""
