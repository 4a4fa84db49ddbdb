"""The only home of private torch APIs and of differences between torch versions."""
