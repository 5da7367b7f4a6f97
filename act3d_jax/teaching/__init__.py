"""Generated questions and the teacher that answers them."""
