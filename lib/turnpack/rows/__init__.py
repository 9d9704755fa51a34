"""Files and data sets to Conversations."""
