"""The programs behind `uopc mnist` and `uopc gpt`, written to be read and copied."""
