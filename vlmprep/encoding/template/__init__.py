"""Messages to text: what a chat template writes, and where the assistant's turns lie in it."""
