"""Private: builds the course's site and notebooks. Nothing here is a public name."""
