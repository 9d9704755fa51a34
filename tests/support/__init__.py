"""What several test files, and the Megatron example, share."""
